"""Each deterministic transform gives the stock loader's bits and leaves the generator as that does."""

import pytest
import torch
from avalanche.benchmarks.utils import AvalancheDataset, PathsDataset, as_classification_dataset
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import MNIST, ImageFolder
from torchvision.models import ResNet18_Weights
from torchvision.transforms import InterpolationMode, v2

from adahat_avalanche._internal.data import batches

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

BILINEAR = InterpolationMode.BILINEAR
DETERMINISTIC = {
    "Resize": lambda t: t.Resize((7, 9)),
    "CenterCrop": lambda t: t.CenterCrop((14, 5)),
    "Pad": lambda t: t.Pad((1, 2), padding_mode="reflect"),
    "Grayscale": lambda t: t.Grayscale(),
    "rotation": lambda t: t.RandomRotation((33, 33)),
    "smooth rotation": lambda t: t.RandomRotation((-70, -70), BILINEAR, expand=True, fill=1),
    "affine": lambda t: t.RandomAffine((9, 9), (0, 0), (1.2, 1.2), (5, 5, 3, 3), BILINEAR),
    "blur": lambda t: t.GaussianBlur(3, 0.7),
    "always": lambda t: t.Compose(
        [t.RandomVerticalFlip(1), t.RandomEqualize(1), t.RandomAdjustSharpness(2, 1)]
    ),
    "never": lambda t: t.RandomInvert(0),
    "applied": lambda t: t.RandomApply([t.RandomGrayscale(1), t.RandomAutocontrast(1)], 1),
}
CONVERSIONS = {
    "v1 bytes": [v1.PILToTensor()],
    "v1 half": [v1.PILToTensor(), v1.ConvertImageDtype(torch.bfloat16), v1.Normalize(0.3, 0.7)],
    "v1 in place": [v1.ToTensor(), v1.Normalize((0.1, 0.2, 0.3), (3, 2, 1), inplace=True)],
    "v1 back to PIL": [v1.ToTensor(), v1.Normalize(0, 2), v1.ToPILImage(), v1.Resize(5), v1.ToTensor()],
    "v1 linear": [
        v1.Resize((2, 2)),
        v1.ToTensor(),
        v1.LinearTransformation(torch.rand(12, 12), torch.rand(12)),
    ],
    "v2": [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.3], [0.7]),
        v2.ToPureTensor(),
    ],
    "v2 unscaled": [v2.Identity(), v2.PILToTensor(), v2.ToDtype(torch.float64)],
    "v2 integers": [v2.ToImage(), v2.ToDtype(torch.int32, scale=True), v2.ConvertImageDtype()],
    "v2 JPEG": [v2.Grayscale(), v2.RGB(), v2.ToImage(), v2.JPEG(40)],
    "preset": [ResNet18_Weights.DEFAULT.transforms(crop_size=6, resize_size=8)],
}


def transformed(source, *transforms):
    return AvalancheDataset([source]).replace_current_transform_group(v2.Compose(transforms))


def pictures(kind):
    pixels = torch.randint(256, (7, 3, 12, 10), dtype=torch.uint8)
    if kind == "PIL":
        return [(Image.fromarray(each.permute(1, 2, 0).numpy()), 0) for each in pixels]
    return TensorDataset(pixels if kind == "bytes" else pixels / 255, torch.zeros(7))


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_transforms_of_any_kind_of_picture(name, version, assert_fast_and_exact):
    for kind in ["PIL", "bytes"] + ["floats"] * (name != "always"):  # Only bytes can be equalised.
        last = version.ToTensor() if kind == "PIL" else version.ConvertImageDtype(torch.float32)
        loader = batches(transformed(pictures(kind), DETERMINISTIC[name](version), last), 4, shuffle=True)
        assert_fast_and_exact(loader)
        assert_fast_and_exact(loader)  # From what was kept.


@pytest.mark.parametrize("name", CONVERSIONS)
def test_conversions(name, assert_fast_and_exact):
    assert_fast_and_exact(batches(transformed(pictures("PIL"), *CONVERSIONS[name]), 4))


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_a_range_of_angles_or_blurs_is_not_taken_for_one(version):
    ranges = [version.RandomRotation(1), version.GaussianBlur(3), version.RandomAffine(0, (0.1, 0))]
    for transform in [*ranges, version.RandomAffine(0, shear=(0, 0, 0, 1)), version.RandomApply(ranges, 1)]:
        assert type(batches(transformed(pictures("floats"), transform), 4)) is DataLoader


def test_torchvisions_mnist_resized(mnist_root, assert_fast_and_exact):
    transform = v1.Compose([v1.Resize(9), v1.Grayscale(3), v1.ToTensor()])
    assert_fast_and_exact(batches(MNIST(mnist_root, train=False, transform=transform), 16))


def test_folders_and_lists_of_files(photos, assert_fast_and_exact):
    transform = v1.Compose([v1.Resize(8), v1.CenterCrop(8), v1.ToTensor(), v1.Normalize(0.5, 0.2)])
    folder = ImageFolder(photos, transform)
    files = [(path.relative_to(photos), 3) for path in photos.glob("*/*")]
    for dataset in (
        folder,
        as_classification_dataset(folder).subset([9, 0, 2]),
        PathsDataset(photos, files, transform),
    ):
        assert_fast_and_exact(batches(dataset, 5, shuffle=True))


def test_photos_are_cropped_at_random_after_what_is_kept(photos, assert_fast_and_exact):
    fixed = [v1.Resize((9, 9)), v1.RandomRotation((5, 5))]
    folder = ImageFolder(
        photos, v1.Compose([*fixed, v1.RandomCrop(6), v1.RandomHorizontalFlip(), v1.ToTensor()])
    )
    assert_fast_and_exact(batches(folder, 1, shuffle=True))


def test_photos_that_differ_in_size_until_their_random_crop(photos, assert_fast_and_exact):
    folder = ImageFolder(photos, v1.Compose([v1.Resize(8), v1.RandomCrop(8), v1.ToTensor()]))
    assert_fast_and_exact(batches(folder, 1, shuffle=True))
    assert [x.shape for x, _ in batches(folder, 2)] == [(2, 3, 8, 8)] * 6


def test_a_damaged_file_raises_the_stock_error(photos):
    (photos / "a/04.jpg").write_text("not a picture")
    with pytest.raises(Image.UnidentifiedImageError, match=r"04\.jpg"):
        list(batches(ImageFolder(photos, v1.Compose([v1.Resize((4, 4)), v1.ToTensor()])), 4))
