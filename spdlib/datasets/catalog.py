"""One entry for each dataset. To add a dataset, add its entry to `DATASETS`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spdlib.datasets import official
from spdlib.datasets.index import Dataset


class Counts(NamedTuple):
    classes: int
    train: int
    test: int


class Source(NamedTuple):
    """A file to download. Checksums read "algorithm:digest", and any one of them will do."""

    url: str
    checksums: tuple[str, ...] = ()
    gigabytes: float = 0
    into: str = ""  # where it goes inside the dataset's folder


@dataclass(frozen=True)
class CatalogEntry:
    """All that is known of a dataset without its files."""

    label: str  # its name in tables and figures
    image_size: int = 448

    # The remaining fields are for published datasets.
    counts: Counts | None = None
    #: Reads the official layout. Without a reader, the dataset is in train/ and val/ folders.
    read: Callable[[Path], Dataset] | None = None
    #: The official layout in words, for error messages.
    layout: str = "train/<class>/ and test/<class>/"
    #: Paths that identify the official layout. "a|b" means either of the two.
    markers: tuple[str, ...] = ()
    #: For markers whose names are too common to go by, a pattern for the file's first bytes.
    openings: dict[str, bytes] = field(default_factory=dict)
    #: A pattern for other names of its folder, in lower case and without punctuation.
    folder: str = ""
    #: Repairs a copy that was read from train/ and val/ folders.
    mend_plain: Callable[[Dataset], Dataset] | None = None
    #: The sizes that the papers state, where they differ, and the function that draws that split.
    paper_counts: Counts | None = None
    paper_split: Callable[[Dataset], Dataset] | None = None
    sources: tuple[Source, ...] = ()
    #: What to do where downloading needs an account. {folder} stands for the dataset's folder.
    instructions: str = ""


PROTOCOLS = ("official", "paper")

_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data"
_INATURALIST = "https://ml-inat-competition-datasets.s3.amazonaws.com/2017"

DATASETS = {
    "demo": CatalogEntry("Demo", image_size=128),
    "folder": CatalogEntry("folder", image_size=224),
    "mit": CatalogEntry(
        "MIT",
        counts=Counts(67, 5360, 1340),
        read=official.read_mit,
        layout="Images/<class>/, TrainImages.txt and TestImages.txt",
        markers=("Images", "TrainImages.txt"),
        folder=r"(mit(indoor)?|indoor(cvpr)?)\d*",
        sources=(
            Source("http://web.mit.edu/torralba/www/TrainImages.txt"),
            Source("http://web.mit.edu/torralba/www/TestImages.txt"),
            Source(
                "http://groups.csail.mit.edu/vision/LabelMe/NewImages/indoorCVPR_09.tar",
                ("sha1:0b252516e746ba428b96af408d2e8162d9b08ac5",),
                2.6,
            ),
        ),
    ),
    "birds": CatalogEntry(
        "Birds",
        counts=Counts(200, 5994, 5794),
        read=official.read_birds,
        layout="images/, images.txt, image_class_labels.txt, train_test_split.txt and classes.txt",
        markers=("images", "image_class_labels.txt"),
        folder=r"(birds?|cub)\d*",
        sources=(
            Source(
                "https://data.caltech.edu/entrys/65de6-vp158/files/CUB_200_2011.tgz",
                ("md5:97eceeb196236b17998738112f37df78",),
                1.2,
            ),
        ),
    ),
    "aircraft": CatalogEntry(
        "Aircraft",
        counts=Counts(100, 6667, 3333),
        read=official.read_aircraft,
        layout="data/images/, data/variants.txt and data/images_variant_{trainval,test}.txt",
        markers=("data/images", "data/variants.txt"),
        folder=r"(fgvc)?air(craft|plane)s?(2013b)?",
        paper_counts=Counts(100, 6600, 3400),
        paper_split=official.aircraft_paper_split,
        sources=(
            Source(
                f"{_OXFORD}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
                ("md5:d4acdd33327262359767eeaa97a4f732", "md5:32eca553f897e747706144f3bb444df0"),
                2.8,
            ),
        ),
    ),
    "cars": CatalogEntry(
        "Cars",
        counts=Counts(196, 8144, 8041),
        read=official.read_cars,
        layout="cars_train/, cars_test/, devkit/ and cars_test_annos_withlabels.mat, "
        "or car_ims/ and cars_annos.mat",
        markers=(
            "cars_train|car_ims",
            "devkit|car_devkit|cars_meta.mat|cars_annos.mat|cars_test_annos_withlabels.mat",
        ),
        folder=r"(stanford)?cars(196|dataset)?",
        sources=(  # the authors' own files are gone, so these are copies
            Source(
                "https://github.com/pytorch/vision/files/11644847/car_devkit.tgz",
                ("md5:c3b158d763b6e2245038c8ad08e45376",),
                into="stanford-cars",
            ),
            Source(
                "https://huggingface.co/datasets/Shiym/ViT-FineTune/resolve/main/stanford_cars/"
                "cars_test_annos_withlabels.mat",
                ("md5:b0a2b23655a3edd16d84508592a98d10",),
                into="stanford-cars",
            ),
            Source("https://s3.amazonaws.com/fast-ai-imageclas/stanford-cars.tgz", gigabytes=2.0),
        ),
    ),
    "dtd": CatalogEntry(
        "DTD",
        counts=Counts(47, 3760, 1880),
        read=official.read_dtd,
        layout="images/<class>/ and labels/{train,val,test}1.txt",
        markers=("images", "labels/train1.txt"),
        folder=r"dtdr?\d*",
        paper_counts=Counts(47, 4512, 1128),
        paper_split=official.dtd_paper_split,
        sources=(
            Source(
                f"{_OXFORD}/dtd/download/dtd-r1.0.1.tar.gz",
                ("md5:fff73e5086ae6bdbea199a49dfb8a4c1",),
                0.7,
            ),
        ),
    ),
    "inaturalist": CatalogEntry(
        "iNaturalist",
        counts=Counts(5089, 579184, 95986),
        read=official.read_inaturalist,
        layout="train_val_images/, train2017.json and val2017.json",
        markers=("train_val_images", "train2017.json|train_val2017"),
        folder=r"inat(uralist)?(2017)?",
        sources=(
            Source(f"{_INATURALIST}/train_val2017.zip"),
            Source(
                f"{_INATURALIST}/train_val_images.tar.gz",
                ("md5:7c784ea5e424efaec655bd392f87301f",),
                200,
            ),
        ),
    ),
    "mini_imagenet": CatalogEntry(
        "mini-ImageNet",
        image_size=224,
        counts=Counts(100, 54000, 6000),
        read=official.read_mini_imagenet,
        layout="train.csv, val.csv and test.csv, beside images/ or ImageNet's train/<wnid>/",
        markers=("images|train", "train.csv"),
        openings={"train.csv": rb"\W*filename,label\s+n\d{16}"},
        mend_plain=official.pool_few_shot_folders,
        instructions="""\
mini-ImageNet is drawn from ImageNet, which needs an account at https://image-net.org.
  1. Download ILSVRC2012_img_train.tar (MD5 1d675b47d978889d74fa0da5fadfb00e) and unpack it:
       mkdir -p {folder}/train && tar -xf ILSVRC2012_img_train.tar -C {folder}/train
       (cd {folder}/train && for class in n*.tar; do
          mkdir "${{class%.tar}}" && tar -xf "$class" -C "${{class%.tar}}" && rm "$class"; done)
     If you have ImageNet already, make {folder}/train a link to its train folder.
  2. Copy train.csv, val.csv and test.csv from data/miniImagenet of
     https://github.com/twitter-research/meta-learning-lstm into {folder}.""",
    ),
    "imagenet100": CatalogEntry(
        "ImageNet100",
        image_size=224,
        counts=Counts(100, 130000, 5000),
        read=official.read_imagenet100,
        layout="train.X1/ to train.X4/ and val.X/, or a class list (Labels.json or "
        "imagenet100.txt) beside ImageNet's train/<wnid>/ and val/<wnid>/",
        markers=("train|train.X1", "val.X|imagenet100.txt|Labels.json"),
        openings={"Labels.json": rb"\W*n\d{8}"},
        instructions="""\
ImageNet100 needs an account at https://www.kaggle.com. With Kaggle's command line:
       kaggle datasets download ambityga/imagenet100 --unzip -p {folder}
  Or, if you have ImageNet with val sorted into class folders, link its train and val into
  {folder} and put a list of 100 class ids beside them as imagenet100.txt.""",
    ),
}
#: The published datasets, which have official counts.
OFFICIAL = {name: entry for name, entry in DATASETS.items() if entry.counts}


def entry_of(name: str) -> CatalogEntry:
    if name not in DATASETS:
        raise ValueError(f"unknown dataset {name!r}; choose from {', '.join(DATASETS)}")
    return DATASETS[name]


def official_counts(name: str, protocol: str | None = None) -> Counts:
    """The classes, training images and test images of a full dataset under a protocol."""
    entry = entry_of(name)
    if entry.counts is None:
        raise ValueError(f"dataset {name!r} has no official counts")
    return (protocol == "paper" and entry.paper_counts) or entry.counts
