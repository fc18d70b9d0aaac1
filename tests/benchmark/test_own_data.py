"""A user's own images, in every form: the same pixels and labels come out, or a message that names the cause."""

import struct
import unicodedata
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data as torch_data
from torchvision import transforms
from torchvision.datasets import ImageFolder

import rvbench
from helpers import Linear, cli_json, refusal
from rvbench.catalogue.methods import recipe_for
from rvbench.core.errors import UserError
from rvbench.data import as_images, limits, open_dataset
from rvbench.data.images import TensorImages

SHAPE = (3, 5, 7)
RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (24, 5, 7, 3), dtype=np.uint8)
X = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
Y = torch.arange(24) // 8
NAMES = ["bird", "cat", "dog"]
MODEL = ("--model", "helpers:Linear", "--model-arg", "classes=3", "--model-arg", f"shape={SHAPE}")
TINY = ("--defense", "standard", "--profile", "quick", "--set", "epochs=1")


def holds(images, x=X, y=Y):
    got_x, got_y = images[:]
    return (
        got_x.dtype == torch.float32 and torch.equal(got_x, x) and got_y.dtype == torch.int64 and torch.equal(got_y, y)
    )


def save(path, picture, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path


def write_folders(root, names=NAMES, rows=range(24)):
    return [save(f"{root}/{names[Y[row]]}/{row:02}.png", PIXELS[row]) for row in rows]


def write_csv(lines, encoding="utf-8", newline="\n"):
    Path("list.csv").write_bytes(newline.join(lines).encode(encoding))
    return "list.csv"


class Items(torch_data.Dataset):
    def __init__(self, item, count=24):
        self.item, self.count, self.reads = item, count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.reads += 1
        return self.item(row)


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


PAIRS = torch_data.TensorDataset(X, Y)
FORMS = {
    "tensors": lambda: (X, Y),
    "uint8 NHWC": lambda: (PIXELS, Y.numpy()),
    "uint8 NCHW": lambda: (PIXELS.transpose(0, 3, 1, 2), Y.tolist()),
    "float64 NHWC": lambda: [PIXELS / 255, Y.numpy().astype(np.uint16)],
    "tensor NHWC": lambda: (torch.from_numpy(PIXELS), Y.byte()),
    "big-endian": lambda: (X.numpy().astype(">f4"), Y.numpy().astype(">i2")),
    "negative strides": lambda: (PIXELS[..., ::-1].copy()[..., ::-1], Y),
    "with gradients": lambda: (X.clone().requires_grad_(), Y.float()),
    "one-hot": lambda: (X, np.eye(3)[Y]),
    "label column": lambda: (X, Y[:, None].int()),
    "lists": lambda: (list(X), list(Y)),
    "dict": lambda: {"x": X, "y": Y},
    "list of pairs": lambda: list(zip(PIXELS, Y.tolist(), strict=True)),
    "list of batches": lambda: list(zip(X.split(12), Y.split(12), strict=True)),
    "Dataset": lambda: PAIRS,
    "Dataset of Pillow images": lambda: Items(lambda row: (Image.fromarray(PIXELS[row]), int(Y[row]))),
    "Dataset of dicts": lambda: Items(lambda row: {"image": PIXELS[row], "label": np.eye(3)[Y[row]]}),
    "IterableDataset": Stream,
    "shuffled loader": lambda: torch_data.DataLoader(PAIRS, 5, shuffle=True, drop_last=True),
    "loader of a stream": lambda: torch_data.DataLoader(Stream(), 5),
    "loader that collates": lambda: torch_data.DataLoader(range(24), 5, collate_fn=lambda rows: (X[rows], Y[rows])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_memory_gives_the_same_images(form):
    state = torch.get_rng_state()
    assert holds(as_images(FORMS[form]()))
    assert torch.equal(state, torch.get_rng_state())


def test_a_loaders_sampler_chooses_the_images():
    loader = torch_data.DataLoader(PAIRS, 2, sampler=torch_data.SubsetRandomSampler([20, 3, 9]))
    assert holds(as_images(loader), X[[3, 9, 20]], Y[[3, 9, 20]])


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x[:, None], lambda x: x[..., None]])
def test_greyscale(arrange):
    images = as_images((arrange(PIXELS[..., 0]), Y))
    assert holds(images, X[:, :1]) and images[:][0].stride() == (35, 35, 7, 1)


def test_rounding_noise_is_clipped():
    noisy = torch.where(X == 0, -1e-6, torch.where(X == 1, 1 + 1e-6, X))
    assert noisy.min() < 0 and noisy.max() > 1
    assert holds(as_images((noisy, Y)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (((X - 0.5) / 0.25, Y), "look normalised.*`mean`"),
        ((X * 2 - 1, Y), "look normalised"),
        (torch_data.TensorDataset((X - 0.5) / 0.25, Y), "look normalised"),
        ((X * 255, Y), "divide them by 255"),
        ((X * 1.05, Y), "clip"),
        ((X / 0 * 0, Y), "NaN"),
        ((PIXELS.astype(np.int64), Y), "int64.*uint8"),
        ((PIXELS[:, :3], Y), r"could be \(N, C, H, W\) or \(N, H, W, C\)"),
        ((X.flatten(1), Y), "Reshape"),
        (([PIXELS[0], PIXELS[1, :4]], [0, 1]), "one size"),
        (Items(lambda row: (X[row, :, : 5 - row % 2], 0)), "5 x 7.*4 x 7.*Resize"),
        (Items(lambda row: X[row]), "without both"),
        (Items(lambda row: (RANDOM.random((3, 5, 7)), 0)), "random transforms"),
        ((X[:0], Y[:0]), "no images"),
        (Items(None, 0), "no images"),
        ([], "no images"),
        ({"x": X, "label": Y, "target": 2 - Y}, "label and target, which differ"),
        ((X, Y[:5]), "24 images but 5 labels"),
        ((X, Y - 1), "label -1"),
        ((X, Y / 2), "label 0.5"),
        ((X, 0.1 + 0.7 * torch.eye(3)[Y]), "soft labels"),
        ((X, ["cat"] * 24), "class numbers"),
        (X, r"Expected \(images, labels\)"),
    ],
)
def test_bad_data_in_memory_is_refused_with_the_cure(data, message):
    with pytest.raises(UserError, match=message):
        rvbench.evaluate(Linear(3, SHAPE), data, "fgsm")


def test_a_random_transform_gives_the_same_image_at_each_reading():
    images = as_images(Items(lambda row: (X[row] * torch.rand(()), Y[row])))
    assert torch.equal(images[5:9][0], images[:][0][5:9])


def test_a_long_dataset_is_read_only_as_far_as_needed():
    dataset = Items(lambda row: (X[row % 24], row % 3), count=5000)
    assert rvbench.evaluate(Linear(3, SHAPE), dataset, "fgsm", n=6, allow_low_accuracy=True).n == 6
    assert dataset.reads < 400


def test_a_dataset_sorted_by_class_is_sampled_from_end_to_end():
    dataset = Items(lambda row: (X[0], row // 200), count=600)
    assert as_images(dataset, 6).first(6).labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert as_images(Items(lambda row: (X[0], row), count=400), 20).first(20).labels.max() > 256


def test_image_folder_keeps_its_target_transform():
    write_folders("set")
    assert holds(as_images(ImageFolder("set", transforms.ToTensor())))
    assert holds(as_images(ImageFolder("set", target_transform=lambda label: 2 - label)), y=2 - Y)


def test_image_folder_has_the_labels_of_its_samples_once_they_are_edited():
    write_folders("set")
    folder = ImageFolder("set")
    folder.samples = [(file, 2 - label) for file, label in folder.samples[4:]]
    assert holds(as_images(folder), X[4:], 2 - Y[4:])
    images = as_images(folder)
    folder.samples.reverse()
    with pytest.raises(UserError, match="Item 0 of the dataset has the label 0"):
        images[:]


def first_labels(labels, n):
    labels = torch.as_tensor(labels)
    return TensorImages(torch.zeros(len(labels), 1, 1, 1), labels).first(n).labels


def test_n_takes_the_first_images_of_a_mixed_source():
    for labels in (torch.randint(10, (200,)), torch.arange(200) % 2, torch.tensor([3, 1, 2, 0, 4, 5, 1, 3])):
        assert torch.equal(first_labels(labels, 5), labels[:5])


def test_n_keeps_the_proportions_of_a_sorted_source():
    assert first_labels([0] * 60 + [1] * 30 + [2] * 10, 10).bincount().tolist() == [6, 3, 1]
    assert first_labels(([0] * 50 + [1] * 50) * 2, 10).bincount().tolist() == [5, 5]
    assert first_labels([0] * 99 + [1], 2).tolist() == [0, 1]
    for _ in range(20):
        counts, n = torch.randint(20, 60, (5,)), int(torch.randint(10, 100, ()))
        taken = first_labels(torch.arange(5).repeat_interleave(counts), n).bincount(minlength=5)
        assert taken.sum() == n and (taken - n * counts / counts.sum()).abs().max() < 1.5


def test_n_below_the_class_count_spreads_over_all_classes():
    taken = first_labels(torch.arange(1000).repeat_interleave(5), 100)
    assert len(taken.unique()) == 100 and (taken // 250).bincount().min() >= 12


@pytest.mark.parametrize(
    "labels",
    [
        torch.arange(1000),
        torch.arange(1000).flip(0),
        torch.tensor(sorted(range(1000), key=str)),
        torch.arange(1000).repeat(3),
        torch.arange(1000).repeat_interleave(2).repeat(2),
    ],
)
def test_n_spreads_over_a_sorted_source_with_few_images_a_class(labels):
    taken = first_labels(labels, 100)
    assert len(taken.unique()) == 100 and (taken // 250).bincount(minlength=4).min() >= 12


@pytest.mark.parametrize("shape", [(64, 3, 3), (200, 1, 1), (64, 11, 9), (64, 9, 9), (3, 3, 64)])
def test_a_tensor_of_many_bands_has_them_first(shape):
    x = torch.rand(24, *shape)
    assert holds(as_images((x, Y)), x) and holds(as_images(torch_data.TensorDataset(x, Y)), x)
    if shape != (64, 11, 9):
        with pytest.raises(UserError, match="could be"):
            as_images((x.numpy(), Y))


def test_every_source_on_disk_gives_the_exact_figure():
    files = write_folders("set")
    for stray in (
        "set/.DS_Store",
        "set/cat/._08.png",
        "set/cat/Thumbs.db",
        "set/.ipynb_checkpoints/a.png",
        "set/README",
    ):
        Path(stray).parent.mkdir(exist_ok=True)
        Path(stray).write_text("stray")
    write_folders("parted/val")
    write_folders("parted/train", rows=[0, 8, 16])
    save("parted/test/unlabelled.png", PIXELS[0])
    np.savez_compressed("keras.npz", x_test=PIXELS, y_test=Y[:, None].numpy(), x_train=PIXELS[:2], y_train=[0, 1])
    write_csv(["path,label", *(f"{file},{label}" for file, label in zip(files, Y.tolist(), strict=True))])
    clean = (Linear(3, SHAPE)(X).argmax(1) == Y).sum().item() / 24
    for source in ("set", "set/", "parted", "keras.npz", "list.csv"):
        assert holds(open_dataset(source).test)
        assert (
            cli_json("run", *MODEL, "--dataset", source, "--attack", "fgsm", "--eps", 0)[0]["clean_accuracy"] == clean
        )
    assert open_dataset("set").class_names == NAMES


def test_files_are_decoded_only_when_used_and_then_named_if_unreadable():
    files = write_folders("set")
    Path(files[9]).write_bytes(Path(files[9]).read_bytes()[:60])
    assert holds(open_dataset("set").test.subset(torch.arange(9)), X[:9], Y[:9])
    assert "09.png" in refusal("run", *MODEL, "--dataset", "set", "--attack", "fgsm")
    Path(files[9]).write_text("<html>404</html>")
    assert "09.png: it is damaged" in refusal("run", *MODEL, "--dataset", "set", "--attack", "fgsm", "--n", "2")


def test_folders_named_by_numbers_are_those_labels():
    for label in range(12):
        save(f"set/{label}/a.png", PIXELS[label])
    x, y = open_dataset("set").test[:]
    assert sorted(y.tolist()) == list(range(12)) and torch.equal(x, X[y])


def test_a_class_without_test_images_does_not_shift_the_others():
    write_folders("set/train", rows=[0, 8, 16])
    write_folders("set/test", rows=[1, 17])
    assert open_dataset("set").test.labels.tolist() == [0, 2]


def test_a_class_may_be_called_train():
    write_folders("set", ["bus", "train", "van"])
    assert holds(open_dataset("set").test) and not open_dataset("set").doubt


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["notes.txt"], "no images in class folders"),
        (["a.png"], "no images in class folders"),
        (["train/a.png", "test/b.png"], "no images in class folders"),
        (["images/a.png"], "single class folder images"),
        (["train/cat/a.png", "train/dog/a.png"], "none under test/ or val/"),
        (["train/cat/a.png", "train/dog/a.png", "val/Dog/a.png"], "Dog is a class that"),
        ([f"{part}_set/{name}/a.png" for part in ("training", "test") for name in NAMES], "such as set.test_set"),
        ([f"seg_{part}/seg_{part}/{name}/a.png" for part in ("train", "test") for name in NAMES], "parts of a"),
        ([f"{part}/{name}/a.png" for part in ("Lernen", "Prüfen") for name in NAMES], "parts of a"),
        ([f"{fold}/{name}/a.png" for fold in range(3) for name in NAMES], "parts of a"),
        ([f"{part}/{name}/a.png" for part in ("train", "eval") for name in NAMES], "such as set.eval"),
        ([f"{name}/{part}/a.png" for part in ("train", "test") for name in NAMES], "parts of a"),
        (["train/cat/a.png", "train/dog/a.png", "unlabelled/a.png"], "parts of a"),
        (["TrainImages/a.png", "test1/a.png"], "parts of a"),
        (["cat/a.png", "dog/notes.txt", "fox/a.png"], "dog has no images"),
    ],
)
def test_a_layout_whose_labels_would_be_a_guess_is_refused(files, message):
    for file in files:
        save(f"set/{file}", PIXELS[0], format="png")
    with pytest.raises(UserError, match=message):
        rvbench.evaluate(Linear(3, SHAPE), "set", "fgsm")


def test_kinds_of_image_file():
    colour, grey = Image.fromarray(PIXELS[0]), Image.fromarray(PIXELS[0, ..., 0])
    with_alpha, palette = colour.copy(), colour.quantize(35)
    with_alpha.putalpha(grey)
    orientation = Image.Exif()
    orientation[274] = 6  # to be turned clockwise
    lying = colour.transpose(Image.Transpose.ROTATE_90)
    for name, picture in {
        "alpha.PNG": with_alpha,
        "palette.png": palette,
        "palette.gif": palette,
        "a.bmp": colour,
    }.items():
        save(f"colour/0/{name}", picture)
    for name in ("turned.png", "turned.tiff", "turned.webp"):
        save(f"colour/0/{name}", lying, exif=orientation, lossless=True)
    deep = Image.fromarray(PIXELS[0, ..., 0].astype(np.uint16) * 257)
    greys = {"a.png": grey, "a.gif": grey, "alpha.png": grey.convert("LA"), "deep.png": deep, "deep.tif": deep}
    for name, picture in (
        greys | {"deep.pgm": deep.convert("I"), "float.tif": Image.fromarray(X[0, 0].numpy())}
    ).items():
        save(f"grey/0/{name}", picture)
        save(f"mixed/0/{name}", picture)
    save("mixed/0/z.png", colour)
    assert torch.equal(open_dataset("colour").test[:][0], X[0].expand(7, -1, -1, -1))
    assert torch.equal(open_dataset("grey").test[:][0], X[0, :1].expand(7, -1, -1, -1))
    assert torch.equal(open_dataset("mixed").test[:][0], torch.cat([X[0, :1].expand(7, 3, -1, -1), X[:1]]))


def test_sixteen_bits_keep_their_precision():
    save("set/0/a.png", np.array([[1, 300, 65535]], np.uint16))
    assert torch.equal(open_dataset("set").test[:][0].flatten(), torch.tensor([1, 300, 65535]) / 65535)


def test_mixed_sizes_are_refused_or_resized_as_torchvision_does():
    for row, (height, width) in enumerate([(20, 33), (41, 17), (9, 9), (12, 15)]):
        save(f"set/{NAMES[row // 2]}/{row}.jpg", Image.fromarray(PIXELS[row]).resize((width, height)))
    message = refusal("run", *MODEL, "--dataset", "set", "--attack", "fgsm")
    assert "0.jpg is 20 x 33 but" in message and "--resize 256:224" in message
    for text, side, crop in (("8", 8, 8), ("12:7", 12, 7)):
        steps = transforms.Compose([transforms.Resize(side), transforms.CenterCrop(crop), transforms.ToTensor()])
        assert open_dataset("set", resize=text).test.digest == as_images(ImageFolder("set", steps)).digest
    model = ("--model", "helpers:Linear", "--model-arg", "shape=3,7,7", "--model-arg", "classes=2")
    assert (
        cli_json("run", *model, "--dataset", "set", "--resize", "12:7", "--attack", "fgsm")[0]["dataset"]
        == "set at 12:7"
    )
    for source, text in (("set", "7:12"), ("set", "0"), ("set", "8x8"), ("set", "99999"), ("fashion-mini", "8")):
        with pytest.raises(UserError, match="--resize"):
            open_dataset(source, resize=text)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side):
    file = Path(save("set/0/huge.png", PIXELS[0]))
    content = file.read_bytes()
    header = b"IHDR" + struct.pack(">2I", side, side) + content[24:29]
    file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UserError, match=r"huge\.png.*80 megapixels"):
        open_dataset("set").load_test()


def test_a_huge_archive_is_refused_by_its_index():
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.filelist[0].file_size = limits.MAX_ARCHIVE_BYTES + 1
    with pytest.raises(UserError, match="limit of 32 GiB"):
        open_dataset("huge.npz")


def test_bad_archives_are_named():
    np.savez("keys.npz", images=PIXELS, labels=Y.numpy())
    np.savez("objects.npz", x=np.array([{}], dtype=object), y=[0])
    Path("cut.npz").write_bytes(Path("keys.npz").read_bytes()[:900])
    Path("set.zip").touch()
    causes = {"keys.npz": "holds images, labels", "objects.npz": "Object arrays", "cut.npz": "incomplete"}
    for file, cause in (causes | {"absent.npz": "no file", "set.zip": "Unpack it"}).items():
        message = refusal("run", *MODEL, "--dataset", file, "--attack", "fgsm")
        assert file in message and cause in message


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        (["path,label"], "{file},{name}", {"encoding": "utf-8-sig", "newline": "\r\n"}),
        (["Path;Label", ";"], "{file};{label},0\n", {}),
        (["sep=;", "My test set;;", "", "ID;Class; File name "], "7;{name}; {file} ", {"newline": "\r"}),
        (["LABEL\tIMAGE_PATH"], '{label}\t"{windows}"', {}),
        ([",class_name,filename,label,"], "0,{name},{absolute},{label}.0,", {}),
        ([], "{file},{label:e}", {}),
        (["path\tnote\tlabel"], '{file}\t"two\nlines"\t{label}', {}),
        (["path,x,y,class,target"], "{file},3,4,{name},{label}", {}),
        (["path,label,label_id"], "{file},{name[1]}{name},{label}", {}),
    ],
)
def test_a_csv_as_spreadsheets_save_it(header, row, options):
    rows = [
        row.format(
            file=file, windows=file.replace("/", "\\"), absolute=Path(file).resolve(), label=label, name=NAMES[label]
        )
        for file, label in zip(write_folders("photos, été" if '"' in row else "été"), Y.tolist(), strict=True)
    ]
    assert holds(open_dataset(write_csv([*header, *rows, "", ""], **options)).test)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a,b,c", "a.png,0,1"], "path,label"),
        (["path,label"], "no images"),
        (["path,label", "a.png,0", "", "c.png,1"], r"line 4: there is no file c\.png"),
        (["path,label", "a.png,cat", "b.png,"], "line 3 has no label"),
        (["path,label", "a.png,cat", "b.png,#N/A"], "line 3 has no label"),
        (["path,label", "a.png,0", "b.png,cat"], "line 3 has the label 'cat'.*line 2 has '0'"),
        (["path,label", "a.png,cat", "b.png,Cat"], "in one way"),
        (["path,label", "a.png,sea lion", "b.png,sea_lion."], "in one way"),
        (["path,label", "a.png,0", "a.png,1"], "same file"),
        (["path;label", "a.png;1.000"], "line 2 has the label 1.000"),
        (["path,label", "a.png,-1"], "label -1"),
        (["path,label", "a.png,1,5"], "more cells"),
        (["path,label,split", "a.png,1,dev"], "split 'dev'"),
        (["path,label", "a.png,café"], "UTF-8"),
        (["path,label,note", 'a.png,0,"big', "b.png,1,"], "line 2 has a quote"),
        (["path,label,note", 'a.png,0,"', 'b.png,1,5"'], "line 2 has a quote"),
        (["note;path;label", ";a.png;0", '"big;a.png;0', 'small";b.png;1'], "line 3 has a quote"),
        (["path,label,note", 'a.png,0,"big', *["b.png,1,"] * 20_000], "line 2.*quote"),
        (["path,label,class_id", "a.png,0,1", "b.png,1,0"], "'label' and 'class_id', which give different"),
        (["path,class,target", "a.png,cat,1", "b.png,dog,0"], "'class' and 'target', which give different"),
        (["path,label,label", "a.png,0,1", "b.png,1,0"], "which give different"),
        (["path,label,true_label", "a.png,cat,dog", "b.png,dog,cat"], "which give different"),
        (["path,label,class_idx", "a.png,cat,0", "b.png,cat,1"], "which give different"),
    ],
)
def test_a_bad_csv_names_its_line(lines, message):
    save("a.png", PIXELS[0]), save("b.png", PIXELS[1])
    with pytest.raises(UserError, match=message):
        open_dataset(write_csv(lines, "cp1252")).load_test()


@pytest.mark.parametrize(
    ("file", "data_dir"), [("set/val/few.txt", None), ("set/few.txt", "."), ("few.txt", "set"), ("few.txt", "set/val")]
)
def test_a_list_picks_images_in_its_order_and_leaves_their_labels(file, data_dir):
    write_folders("set/val")
    Path(file).write_bytes(b"dog/20.png\r\nbird\\03.png\r\n\r\n./dog/17.png \r\n")
    assert holds(open_dataset(file, data_dir and Path(data_dir)).test, X[[20, 3, 17]], torch.tensor([2, 0, 2]))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["cat/00.png"], r"lists cat/00\.png, which is not beside it.*--data-dir"),
        (["cat/08.png", "", "cat/00.png"], "line 3: there is no file"),
        (["cat/08.png", "cat/08.png"], "line 2 lists cat/08.png a second time"),
        (["cat/08.png", "cat/../dog/16.png"], "line 2: .* no class folder"),
        (["cat/08.png", "08.png"], "line 2: .* no class folder"),
        (["cat/08.png", "cat/09"], "not every line is the path of an image"),
    ],
)
def test_a_bad_list_names_its_line(lines, message):
    write_folders(".")
    with pytest.raises(UserError, match=message):
        open_dataset(write_csv(lines)).load_test()


@pytest.mark.parametrize(("on_disk", "in_the_list"), [("NFC", "NFD"), ("NFD", "NFC")])
@pytest.mark.parametrize("row", ["{file}", "{file},{file.parent}"])
def test_a_path_may_spell_its_accents_as_another_system_does(on_disk, in_the_list, row):
    files = write_folders(".", [unicodedata.normalize(on_disk, name) for name in ("bébé", "café", "dog")])
    rows = [unicodedata.normalize(in_the_list, row.format(file=Path(file))) for file in files]
    assert holds(open_dataset(write_csv(rows)).test)


def test_training_never_sees_a_test_image():
    files = write_folders("set")
    parted = open_dataset("set").with_training_set()
    rows = [
        [int((image == X).flatten(1).all(1).nonzero()) for image in part[:][0]] for part in (parted.test, parted.train)
    ]
    assert sorted(rows[0] + rows[1]) == list(range(24)) and len(rows[0]) == 4 and len(parted.test.labels.unique()) == 3

    splits = [
        f"{file},{Y[row]},{split}" for row, file in enumerate(files) for split in ["Train", "test"][: 1 + (row < 4)]
    ]
    listed = open_dataset(write_csv(["path,label,split", *splits])).with_training_set()
    assert holds(listed.test, X[:4], Y[:4]) and holds(listed.train, X[4:], Y[4:])

    np.savez("same.npz", x_train=PIXELS, y_train=Y.numpy(), x_test=X.numpy(), y_test=Y.numpy())
    assert "also a test image" in refusal("train", *TINY, "--dataset", "same.npz")


def test_train_and_run_hold_out_the_same_images():
    write_folders("set")
    [trained] = cli_json("train", *TINY, "--dataset", "set")
    assert (trained["dataset"], trained["n"]) == ("set (held-out fifth)", 4)
    for defense in ((*TINY, "--no-train"), ("--defense", "standard", "--weights", trained["weights"])):
        [run] = cli_json("run", *defense, "--dataset", "set", "--attack", "fgsm")
        assert (run["dataset"], run["n"], run["clean_accuracy"]) == (trained["dataset"], 4, trained["clean_accuracy"])


def test_training_files_are_not_decoded_again_for_each_model(monkeypatch):
    write_folders("set")
    dataset = open_dataset("set").with_training_set()
    first, second = (recipe_for(name, dataset, "quick", {}) for name in ("standard", "pgd_at"))
    decoded = first.training_images()
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("a file was decoded again"))
    assert len(decoded.x) == 20 and torch.equal(second.training_images().x, decoded.x)


def test_saved_examples_are_lossless_and_give_the_same_figure():
    model = Linear(3, SHAPE)
    y = model(X).argmax(1)
    np.savez("set.npz", x=PIXELS, y=y.numpy())
    [attacked] = cli_json(
        "run", *MODEL, "--dataset", "set.npz", "--attack", "pgd", "--eps", "0.03", "--save-adv", "adv.npz"
    )
    [again] = cli_json("run", *MODEL, "--dataset", "adv.npz", "--attack", "fgsm", "--eps", "0")
    assert 0 < again["clean_accuracy"] == again["robust_accuracy"] == attacked["robust_accuracy"] < 1
    x_adv = rvbench.evaluate(model, (X, y), "pgd", 0.03).x_adv
    with np.load("adv.npz") as saved:
        assert saved["x"].dtype == np.float32 and np.array_equal(saved["x"], x_adv.numpy())
    assert holds(open_dataset("adv.npz").test, x_adv, y)
    assert "--weights" in refusal("run", *TINY, "--dataset", "adv.npz", "--attack", "fgsm")
