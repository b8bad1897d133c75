"""What a precision costs: a model's results against a data set's labels, or against its own in fp32."""
