"""The text, face and super-resolution models, beside OpenCV's."""

import numpy as np
import onnx
import pytest

from tests.dnn.scripts import imread
from tests.dnn.test_scripts import assert_same
from tests.formats.darknet.files import opencv4
from tests.formats.onnx.models import normal, parse
from tests.net.support import python
from weldnn import InputError, ModelError, dnn


def giving(folder, **arrays):
    """The path of a model that gives these arrays for any picture."""
    outputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in arrays.items())
    nodes = "  ".join(
        f"{n}_flat = Conv<kernel_shape = [1, 1]>(mean, {n}_w, {n}_b)  {n} = Reshape({n}_flat, {n}_shape)"
        for n in arrays
    )
    model = parse(f"g (float[1,3,h,w] x) => ({outputs}) {{ mean = GlobalAveragePool(x)  {nodes} }}")
    for name, x in arrays.items():
        held = {"w": np.zeros((x.size, 3, 1, 1), np.float32), "b": x.ravel(), "shape": np.int64(x.shape)}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(v, f"{name}_{k}") for k, v in held.items())
    onnx.save(model, path := str(folder / "model.onnx"))
    return path


def both(script, *arguments):
    ours, theirs = script(dnn, *arguments), script(opencv4().dnn, *arguments)
    assert_same(ours, theirs)
    return ours


def detections(model, size):
    model.setPreferableTarget(dnn.DNN_TARGET_CPU).setInputSize(64, 48)
    frame = np.zeros((*size, 3), np.uint8)
    return model.detect(frame), model.detectTextRectangles(frame)


@pytest.mark.parametrize("size", [(48, 64), (120, 160), (100, 90)])
@pytest.mark.parametrize("least", [0.8, 2])
def test_east(tmp_path, size, least):
    random = np.random.default_rng(0)
    geometry = random.uniform(1, 9, (1, 5, 12, 16)).astype(np.float32)
    geometry[0, 4] = random.uniform(-0.7, 0.7, (12, 16))
    path = giving(tmp_path, a=geometry, b=random.random((1, 1, 12, 16), np.float32))

    def script(module):
        model = module.TextDetectionModel_EAST(path).setConfidenceThreshold(least).setNMSThreshold(0.2)
        return detections(model, size), model.getConfidenceThreshold(), model.getNMSThreshold()

    assert (len(both(script)[0][0][0]) > 10) == (least < 1)


@pytest.mark.parametrize("size", [(96, 128), (300, 270)])
@pytest.mark.parametrize(("binary", "most"), [(0.3, 0), (0.3, 3), (2, 0)])
def test_db(tmp_path, size, binary, most):
    cv2, plane, random = opencv4(), np.zeros((96, 128), np.float32), np.random.default_rng(1)
    for cell in range(12):
        box = (16 + 32 * (cell % 4), 16 + 32 * (cell // 4)), (26, 2 + cell % 6 * 2), 17 * cell
        cv2.fillPoly(plane, [np.int32(cv2.boxPoints(box))], random.uniform(0.4, 1))
    plane[-5:, -20:] = 0.9
    path = giving(tmp_path, y=plane)

    def script(module):
        model = module.TextDetectionModel_DB(module.readNet(path)).setBinaryThreshold(binary).setUnclipRatio(1.7)
        model.setPolygonThreshold(0.55).setMaxCandidates(most)
        settings = model.getBinaryThreshold(), model.getPolygonThreshold(), model.getUnclipRatio()
        return detections(model, size), settings, model.getMaxCandidates()

    assert bool(both(script)[0][0][0]) == (binary < 1)


@pytest.mark.parametrize("seed", range(3))
def test_recognition(tmp_path, seed):
    scores = normal(20, 1, 13, seed=seed) * 1.5 + np.float32([1.5] + [0] * 12)
    path, frame = giving(tmp_path, y=scores - np.log(np.exp(scores).sum(2, keepdims=True))), np.zeros((9, 9, 3), "u1")

    def script(module):
        model = module.TextRecognitionModel(path).setVocabulary([*"abcdefghijk", "字"]).setDecodeType("CTC-greedy")
        model.setPreferableTarget(dnn.DNN_TARGET_CPU).setInputSize(8, 8)
        texts = [model.recognize(frame), model.getVocabulary(), model.getDecodeType()]
        model.setDecodeType("CTC-prefix-beam-search")
        for options in (1,), (2,), (10,), (4, 3):
            texts.append(model.setDecodeOptsCTCPrefixBeamSearch(*options).recognize(frame))
        return texts

    assert len(both(script)[0]) > 5


def test_recognition_of_boxes_and_its_errors(tmp_path):
    path, frame = giving(tmp_path, y=np.eye(3, dtype="f")[[1, 1, 0, 1, 2], None]), np.zeros((9, 9, 3), np.uint8)
    model = dnn.TextRecognitionModel(path).setPreferableTarget(dnn.DNN_TARGET_CPU).setInputSize(8, 8)
    with pytest.raises(InputError, match="setDecodeType"):
        model.recognize(frame)
    with pytest.raises(InputError, match="setVocabulary"):
        model.setDecodeType("CTC-greedy").recognize(frame)
    with pytest.raises(ModelError, match="a vocabulary of 3"):
        model.setVocabulary("abc").recognize(frame)
    assert model.setVocabulary("ab").recognize(frame, [(0, 0, 4, 4), (1, 2, 8, 7)]) == ("aab", "aab")
    with pytest.raises(InputError, match="not inside"):
        model.recognize(frame, [(5, 5, 5, 2)])


@pytest.mark.parametrize("least", [0.7, 2])
def test_yunets_decoding(tmp_path, least):
    arrays = {
        f"{part}_{stride}": normal(1, 96 * 64 // stride**2, numbers, seed=seed) / 2 + (numbers == 1) * np.float32(0.6)
        for stride in (8, 16, 32)
        for seed, (part, numbers) in enumerate({"cls": 1, "obj": 1, "bbox": 4, "kps": 10}.items())
    }
    path, found = giving(tmp_path, **arrays), []
    for module in dnn, opencv4():
        buffers = np.fromfile(path, np.uint8), np.zeros(0, np.uint8)
        model = module.FaceDetectorYN.create("onnx", *buffers, (1, 1), least, 0.1, 40, target_id=dnn.DNN_TARGET_CPU)
        model.setInputSize((90, 50))
        settings = model.getInputSize(), model.getScoreThreshold(), model.getNMSThreshold(), model.getTopK()
        found.append((model.detect(np.zeros((50, 90, 3), np.uint8)), settings, model.detect(np.zeros((0, 0, 3), "u1"))))
    assert_same(*found)
    assert (found[0][0][1] is None) == (least > 1)


def test_yunet_finds_the_face(data, fast_device):
    target = dnn.DNN_TARGET_CUDA if fast_device == "cuda" else dnn.DNN_TARGET_CPU
    path, picture = data / "trained/onnx/yunet_2023mar_int8.onnx", imread(data, "astronaut.png")[:250, :330]
    model = dnn.FaceDetectorYN.create(
        model=path, config="", input_size=(320, 320), score_threshold=0.6, target_id=target
    )
    with pytest.raises(InputError, match="call setInputSize"):
        model.detect(picture)
    model.setInputSize((330, 250))
    ((x, y, width, height, *_, score),) = model.detect(picture)[1]
    assert score > 0.85 and [x, y, x + width, y + height] == pytest.approx([181, 62, 270, 174], abs=6)


def test_sface(tmp_path):
    model = parse("""g (float[1,3,112,112] x) => (float[1,12] y) {
        p = AveragePool<kernel_shape = [56, 56], strides = [56, 56]>(x)  y = Flatten(p) }""")
    onnx.save(model, path := str(tmp_path / "model.onnx"))
    cv2, found = opencv4(), []
    picture = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8), (200, 150))
    faces = np.float32([[0] * 4 + [70, 50, 120, 62, 92, 80, 68, 98, 105, 109, 1]] * 2)
    faces[1, 4:14:2] = 190 - faces[1, 4:14:2]
    for module in dnn, cv2:
        recogniser = module.FaceRecognizerSF.create(path, "", dnn.DNN_BACKEND_OPENCV, dnn.DNN_TARGET_CPU)
        crops = [recogniser.alignCrop(picture, face) for face in faces]
        features = [recogniser.feature(crop) / 255 for crop in crops]
        found.append((crops, features, [recogniser.match(*np.copy(features), kind) for kind in (0, 1)]))
    assert np.abs(np.int16(found[0][0]) - found[1][0]).max() <= 1
    assert_same(found[0][1:], found[1][1:])


@pytest.mark.parametrize(("file", "algorithm", "scale"), [("ESPCN_x2", "espcn", 2), ("FSRCNN_x3", "fsrcnn", 3)])
def test_super_resolution_restores_a_photo(data, file, algorithm, scale):
    cv2, photo = opencv4(), imread(data, "chelsea.png")[90:162, 132:216]
    small, results = cv2.resize(photo, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA), []
    for module in filter(None, (dnn, getattr(cv2, "dnn_superres", None))):  # Only OpenCV's contrib builds have it.
        model = module.DnnSuperResImpl.create()
        model.readModel(str(data / f"trained/tensorflow/{file}.pb"))
        model.setModel(algorithm, scale)
        model.setPreferableTarget(dnn.DNN_TARGET_CPU)
        results.append([model.upsample(x) for x in (small, np.float32(small), small[..., 1].copy())])
    (colour, floats, grey), plain = results[0], cv2.resize(small, photo.shape[1::-1])
    assert min(cv2.PSNR(colour, photo), cv2.PSNR(floats, photo)) > cv2.PSNR(plain, photo) + 0.5
    assert cv2.PSNR(grey, photo[..., 1]) > cv2.PSNR(plain[..., 1], photo[..., 1]) + 0.5
    assert all(np.abs(np.int16(a) - b).max() <= 2 for a, b in zip(results[0], results[-1], strict=True))


def test_edsr_works_about_its_mean_and_mistakes_are_named(tmp_path):
    onnx.save(parse("g (float[1,3,h,w] x) => (float[1,3,h,w] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    model, picture = dnn.DnnSuperResImpl.create(), np.full((2, 2, 3), (100, 250, 0), np.uint8)
    with pytest.raises(InputError, match="readModel first"):
        model.setPreferableTarget(dnn.DNN_TARGET_CPU)
    model.readModel(tmp_path / "model.onnx")
    model.setPreferableTarget(dnn.DNN_TARGET_CPU)
    with pytest.raises(InputError, match="call setModel"):
        model.upsample(picture)
    model.setModel("edsr", 1)
    assert model.upsample(picture)[1, 1].tolist() == [106, 0, 229]


PATCHED = """
import cv2, weldnn.dnn as ours
ours.patch()
assert cv2.cuda.getCudaEnabledDeviceCount() == 0
ours.patch(count_gpus=True)
from cv2 import dnn_superres
assert isinstance(dnn_superres.DnnSuperResImpl_create(), ours.DnnSuperResImpl)
assert cv2.FaceDetectorYN_create == ours.FaceDetectorYN.create and cv2.FaceRecognizerSF is ours.FaceRecognizerSF
assert cv2.dnn_TextRecognitionModel is ours.TextRecognitionModel and cv2.dnn_registerLayer is ours.registerLayer
cv2.cuda.setDevice(0)
try:
    cv2.cuda.setDevice(99)
except cv2.error as error:
    print(cv2.cuda.getCudaEnabledDeviceCount() > 0, cv2.cuda.getDevice(), "no GPU 99" in str(error))
"""


def test_patch_moves_these_too_and_can_count_gpus(gpu):
    pytest.importorskip("cv2", reason="there is no OpenCV to patch")
    assert python(PATCHED).split() == ["True", "0", "True"]
