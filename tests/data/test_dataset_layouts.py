"""Datasets as they are published and exported: each is read correctly, or refused with the option that settles it."""

import json
import re
import unicodedata
from collections import Counter

import pytest

from gmmhm_fast.data import TableOptions, read_manifest
from tests.data.support import get_labels, write_files

RSNA_BOXES = "patientId,x,y,width,height,Target\na,,,,,0\nb,1,2,3,4,1\nb,5,6,7,8,1"
RSNA_FILES = {
    "stage_2_train_images/a.dcm stage_2_train_images/b.dcm stage_2_test_images/c.dcm": "",
    "stage_2_train_labels.csv": RSNA_BOXES,
    "stage_2_detailed_class_info.csv": "patientId,class\na,Normal\nb,Lung Opacity\nb,Lung Opacity",
    "stage_2_sample_submission.csv": "patientId,PredictionString\nc,0.5 0 0 100 100",
}
MIMIC_FILES = {
    "2.1.0/files/p10/p1001/s51/a-1.jpg 2.1.0/files/p10/p1001/s51/a-2.jpg 2.1.0/files/p11/p1102/s52/b.jpg": "",
    "2.1.0/files/p11/p1103/s53/c.jpg 2.1.0/files/p11/p1103/s54/d.jpg": "",
    "2.1.0/mimic-cxr-2.0.0-chexpert.csv.gz": (
        "subject_id,study_id,Edema,Fracture,No Finding\n1103,53,,,1.0\n1001,51,1.0,,\n1102,52,-1.0,,"
    ),
    "2.1.0/mimic-cxr-2.0.0-negbio.csv.gz": "subject_id,study_id,Edema,Fracture\n1001,51,,1.0",
    "2.1.0/mimic-cxr-2.0.0-split.csv.gz": (
        "dicom_id,study_id,subject_id,split\na-1,51,1001,train\na-2,51,1001,train\nb,52,1102,validate\n"
        "c,53,1103,test\nd,54,1103,test"
    ),
}
BATCH_1, BATCH_2 = "CheXpert-v1.0 batch 1 (validate & csv)", "CheXpert-v1.0 batch 2 (train 1)"
VIEW = "study1/view1_frontal.jpg"
CHEXPERT_FILES = {
    (f"{BATCH_2}/patient01/{VIEW}", f"{BATCH_1}/valid/patient02/{VIEW}"): "",
    f"chexlocalize/CheXpert/test/patient03/{VIEW}": "",
    f"{BATCH_1}/train.csv": f"Path,Frontal/Lateral,Edema\nCheXpert-v1.0/train/patient01/{VIEW},Frontal,1.0",
    f"{BATCH_1}/valid.csv": f"Path,Frontal/Lateral,Edema\nCheXpert-v1.0/valid/patient02/{VIEW},Frontal,0.0",
    "chexlocalize/CheXpert/test_labels.csv": f"Path,Edema\ntest/patient03/{VIEW},1",
    "train_cheXbert.csv": f"Path,Frontal/Lateral,Edema\nCheXpert-v1.0/train/patient01/{VIEW},Frontal,0.0",
}
VINDR_FILES = {
    "train/a.dicom train/b.dicom test/c.dicom": "",
    "annotations/image_labels_train.csv": (
        "image_id,rad_id,Edema,Other diseases,No finding\n"
        "a,R1,1,0,0\na,R2,1,1,0\na,R3,0,0,1\nb,R1,0,0,1\nb,R4,0,0,1\nb,R5,1,0,0"
    ),
    "annotations/image_labels_test.csv": "image_id,Edema,Other disease,No finding\nc,0,1,0",
    "annotations/annotations_train.csv": "image_id,rad_id,class_name,x_min,y_min\na,R1,Edema,1,2",
}
PADCHEST_FILES = {
    "0/a.png 54/b.png 54/c.png": "",
    "PADCHEST_chest_x_ray_images_labels_160K_01.02.19.csv.gz": (
        ",ImageID,ImageDir,PatientID,MethodLabel,Labels\n0,a.png,0,7,Physician,['normal']\n"
        "1,b.png,54,8,RNN_model,\"['nodule', ' pleural effusion', '']\"\n2,c.png,54,9,Physician,"
    ),
}
TWO_IMAGES = {"images/a.png images/b.png": ""}
TWO_ROWS = "image,label\na,cat\nb,dog"
TWO_LABELS = "images/a.png train cat; images/b.png train dog"
CLASS_DIRECTORIES = {"cat/a.png dog/b.png": ""}
CLASS_LABELS = "cat/a.png train cat; dog/b.png train dog"
SERVER_ROWS = "image,label\n/srv/pacs/train/1.png,cat\n/srv/pacs/test/1.png,dog"
NFD_NAME = unicodedata.normalize("NFD", "é/ü.png")

# name: (files, DATA, options, "path split label; ..."), in which findings are a list.
READ_CASES = {
    "rsna": (
        RSNA_FILES,
        "",
        {},
        "stage_2_train_images/a.dcm train No Lung Opacity; stage_2_train_images/b.dcm train Lung Opacity",
    ),
    "rsna three classes": (
        RSNA_FILES,
        "stage_2_detailed_class_info.csv",
        {},
        "stage_2_train_images/a.dcm train Normal; stage_2_train_images/b.dcm train Lung Opacity",
    ),
    "mimic": (
        MIMIC_FILES,
        "",
        {},
        "2.1.0/files/p10/p1001/s51/a-1.jpg train [Edema]; 2.1.0/files/p10/p1001/s51/a-2.jpg train [Edema]; "
        "2.1.0/files/p11/p1102/s52/b.jpg val []; 2.1.0/files/p11/p1103/s53/c.jpg test [No Finding]",
    ),
    "mimic negbio": (
        MIMIC_FILES,
        "2.1.0/mimic-cxr-2.0.0-negbio.csv.gz",
        {},
        "2.1.0/files/p10/p1001/s51/a-1.jpg train [Fracture]; 2.1.0/files/p10/p1001/s51/a-2.jpg train [Fracture]",
    ),
    "chexpert batches": (
        CHEXPERT_FILES,
        "",
        {},
        f"{BATCH_2}/patient01/{VIEW} train [Edema]; {BATCH_1}/valid/patient02/{VIEW} val []; "
        f"chexlocalize/CheXpert/test/patient03/{VIEW} test [Edema]",
    ),
    "chexpert train.csv": (CHEXPERT_FILES, f"{BATCH_1}/train.csv", {}, f"{BATCH_2}/patient01/{VIEW} train [Edema]"),
    "chexpert relabelled": (CHEXPERT_FILES, "train_cheXbert.csv", {}, f"{BATCH_2}/patient01/{VIEW} train []"),
    "vindr": (
        VINDR_FILES,
        "",
        {},
        "train/a.dicom train [Edema]; train/b.dicom train [No finding]; test/c.dicom test [Other diseases]",
    ),
    "vindr on kaggle": (
        {
            "train/a.dicom train/b.dicom test/c.dicom": "",
            "sample_submission.csv": "image_id,PredictionString\nc,14 1 0 0 1 1",
            "train.csv": "image_id,class_name,class_id,rad_id,x_min,y_min\na,ILD,5,R1,1,1\na,Mass,8,R1,2,2\n"
            "a,ILD,5,R2,1,1\na,ILD,5,R2,3,3\na,No finding,14,R3,,\nb,No finding,14,R1,,",
        },
        "",
        {},
        "train/a.dicom train [ILD]; train/b.dicom train []",
    ),
    "padchest": (PADCHEST_FILES, "", {}, "0/a.png train [normal]; 54/b.png train [nodule,pleural effusion]"),
    "imagefolder per split": (
        {
            "data/train/1.png data/validation/1.png data/eval/1.png": "",
            "data/train/metadata.jsonl": '{"file_name": "1.png", "label": 0}',
            "data/validation/metadata.jsonl": '{"file_name": "1.png", "label": 1}',
            "data/eval/metadata.jsonl": '{"file_name": "1.png", "label": 1}',
        },
        "",
        {},
        "data/train/1.png train 0; data/validation/1.png val 1; data/eval/1.png test 1",
    ),
    "imagefolder with one metadata file": (
        {"train/1.png test/1.png": "", "metadata.csv": "file_name,label\ntrain/1.png,cat\ntest/1.png,dog"},
        "",
        {},
        "train/1.png train cat; test/1.png test dog",
    ),
    "imagefolder with captions": (
        CLASS_DIRECTORIES | {"metadata.csv": "file_name,text\ncat/a.png,A cat\ndog/b.png,A dog"},
        "",
        {},
        CLASS_LABELS,
    ),
    "aptos": (
        {
            "train_images/a.png train_images/b.png test_images/c.png": "",
            "train.csv": "id_code,diagnosis\na,0\nb,4",
            "test.csv": "id_code\nc",
            "sample_submission.csv": "id_code,diagnosis\nc,0",
        },
        "",
        {},
        "train_images/a.png train 0; train_images/b.png train 4",
    ),
    "ham10000": (
        {
            "HAM10000_images_part_1/a.jpg ham10000_images_part_1/a.jpg HAM10000_images_part_2/b.jpg": "",
            "HAM10000_metadata.csv": "lesion_id,image_id,dx,dx_type,age,sex\nL1,a,nv,histo,80,male\nL2,b,mel,histo,5,",
            "hmnist_8_8_L.csv": "pixel0000,pixel0001,label\n1,2,0",
        },
        "",
        {},
        "HAM10000_images_part_1/a.jpg train nv; HAM10000_images_part_2/b.jpg train mel",
    ),
    "isic 2018": (
        {
            "ISIC2018_Task3_Training_Input/a.jpg ISIC2018_Task3_Test_Input/b.jpg": "",
            "ISIC2018_Task3_Training_GroundTruth/ISIC2018_Task3_Training_GroundTruth.csv": "image,MEL,NV\na,1.0,0.0",
            "ISIC2018_Task3_Test_GroundTruth/ISIC2018_Task3_Test_GroundTruth.csv": "image,MEL,NV\nb,0.0,1.0",
        },
        "",
        {},
        "ISIC2018_Task3_Training_Input/a.jpg train MEL; ISIC2018_Task3_Test_Input/b.jpg test NV",
    ),
    "covid radiography": (
        {"COVID/images/1.png COVID/masks/1.png Normal/images/2.png Normal/masks/2.png": ""}
        | {"COVID.metadata.csv": "FILE NAME,FORMAT,SIZE,URL\n1,PNG,256*256,x"},
        "",
        {},
        "COVID/images/1.png train COVID; Normal/images/2.png train Normal",
    ),
    "mask files": (CLASS_DIRECTORIES | {"cat/a_mask.png cat/a_mask_1.png dog/masks/b.png": ""}, "", {}, CLASS_LABELS),
    "class named mask": (
        {"mask/a.png no_mask/b.png": ""},
        "",
        {},
        "mask/a.png train mask; no_mask/b.png train no_mask",
    ),
    "label file and masks": (TWO_IMAGES | {"masks/a.png masks/b.png": "", "x.csv": TWO_ROWS}, "", {}, TWO_LABELS),
    "masks per split": (
        {"train/cat/a.png train_masks/cat/a.png test/cat/b.png": ""},
        "",
        {},
        "train/cat/a.png train cat; test/cat/b.png test cat",
    ),
    "label file of other images": (
        {"train/cat/a.png train/dog/b.png test/1.png test/2.png test/3.png": ""}
        | {"test.csv": "image,label\n1,x\n2,y\n3,x"},
        "",
        {},
        "train/cat/a.png train cat; train/dog/b.png train dog",
    ),
    "tiny imagenet": (
        {"train/n01/images/a.JPEG train/n02/images/b.JPEG val/images/c.JPEG test/images/d.JPEG": ""},
        "",
        {},
        "train/n01/images/a.JPEG train n01; train/n02/images/b.JPEG train n02",
    ),
    "intel scenes": (
        {"seg_train/seg_train/sea/a.jpg seg_train/seg_train/ice/b.jpg seg_test/seg_test/sea/c.jpg": ""}
        | {"seg_pred/seg_pred/d.jpg": ""},
        "",
        {},
        "seg_train/seg_train/sea/a.jpg train sea; seg_train/seg_train/ice/b.jpg train ice; "
        "seg_test/seg_test/sea/c.jpg test sea",
    ),
    "split directories with suffix": (
        {"training_set/cat/a.png TestSet/cat/b.png val2017/cat/c.png": ""},
        "",
        {},
        "training_set/cat/a.png train cat; TestSet/cat/b.png test cat; val2017/cat/c.png val cat",
    ),
    "splits inside classes": (
        {"cat/train/a.png cat/test/b.png dog/train/c.png": ""},
        "",
        {},
        "cat/train/a.png train cat; cat/test/b.png test cat; dog/train/c.png train dog",
    ),
    "class named test tube": (
        {("test tube/a.png", "train/b.png", "bus/c.png"): ""},
        "",
        {},
        "test tube/a.png train test tube; train/b.png train train; bus/c.png train bus",
    ),
    "food-101": (
        {"images/pie/1.jpg images/soup/1.jpg": "", "meta/train.txt": "pie/1", "meta/test.txt": "soup/1"},
        "",
        {},
        "images/pie/1.jpg train pie; images/soup/1.jpg test soup",
    ),
    "table of splits": (
        CLASS_DIRECTORIES | {"splits.csv": "image,is_test\na.png,0\nb.png,1"},
        "",
        {},
        "cat/a.png train cat; dog/b.png test dog",
    ),
    "imagenette": (
        {"train/n01/a.jpg train/n02/b.jpg val/n01/c.jpg": ""}
        | {"noisy.csv": "path,noisy_labels_0,is_valid\ntrain/n01/a.jpg,n02,False\nval/n01/c.jpg,n01,True"},
        "noisy.csv",
        {"label_column": "noisy_labels_0"},
        "train/n01/a.jpg train n02; val/n01/c.jpg val n01",
    ),
    "roboflow": (
        {
            "train/a.rf.1f.jpg valid/b.rf.2e.jpg": "",
            "train/_classes.csv": "filename, cat, dog\na.rf.1f.jpg, 1, 1",
            "valid/_classes.csv": "filename, cat, dog\nb.rf.2e.jpg, 0, 1",
        },
        "",
        {},
        "train/a.rf.1f.jpg train [cat,dog]; valid/b.rf.2e.jpg val [dog]",
    ),
    "detection boxes": (
        TWO_IMAGES | {"x.csv": "filename,class,xmin,ymin\na.png,cat,1,1\na.png,dog,2,2\nb.png,dog,1,1"},
        "",
        {},
        "images/a.png train [cat,dog]; images/b.png train [dog]",
    ),
    "label studio upload": (
        TWO_IMAGES
        | {
            "export.csv": "annotation_id,annotator,choice,id,image,lead_time\n"
            "1,1,cat,1,/data/upload/3/0a1b2c3d-a.png,1.5\n2,1,dog,2,/data/upload/3/9f8e7d6c-b.png,2"
        },
        "",
        {},
        TWO_LABELS,
    ),
    "label studio local files": (
        TWO_IMAGES | {"x.csv": "image,choice\n/data/local-files/?d=images%2Fa.png,cat\ns3://x/images/b.png,dog"},
        "x.csv",
        {},
        TWO_LABELS,
    ),
    "cvat imagenet export": (CLASS_DIRECTORIES | {"synsets.txt": "cat\ndog"}, "", {}, CLASS_LABELS),
    "planet tags": (
        TWO_IMAGES | {"x.csv": "image_name,tags\na,haze water\nb,haze\nc,water", "images/c.png": ""},
        "",
        {"task": "multilabel"},
        "images/a.png train [haze,water]; images/b.png train [haze]; images/c.png train [water]",
    ),
    "dog breeds": (TWO_IMAGES | {"labels.csv": "id,breed\na,cat\nb,dog"}, "", {}, TWO_LABELS),
    "unnamed image column": (TWO_IMAGES | {"x.csv": "id,scan,label\nb,a.png,cat\na,b.png,dog"}, "", {}, TWO_LABELS),
    "storage directories": (
        {"images_part_0/a.png images_part_1/b.png": "", "labels.csv": "image,label\na,cat\nb,cat"},
        "",
        {},
        "images_part_0/a.png train cat; images_part_1/b.png train cat",
    ),
    "equal names in two splits": (
        {"train/1.png test/1.png": "", "train.csv": "id,label\n1,cat", "test.csv": "id,label\n1,dog"},
        "",
        {},
        "train/1.png train cat; test/1.png test dog",
    ),
    "unlabelled test file": (
        TWO_IMAGES | {"images/c.png": "", "train.csv": TWO_ROWS, "test.csv": "image,label\nc,"},
        "",
        {},
        TWO_LABELS,
    ),
    "sibling directory": (TWO_IMAGES | {"annotations/x.csv": TWO_ROWS}, "annotations/x.csv", {}, TWO_LABELS),
    "deep directories": (
        {"f/1/2/3/4/a.png f/b.png": "", "x.csv": TWO_ROWS},
        "x.csv",
        {},
        "f/1/2/3/4/a.png train cat; f/b.png train dog",
    ),
    "server paths": (
        {"copy/train/1.png copy/test/1.png": "", "project/x.csv": SERVER_ROWS},
        "project/x.csv",
        {"image_directory": "copy"},
        "copy/train/1.png train cat; copy/test/1.png test dog",
    ),
    "windows paths": (TWO_IMAGES | {"x.csv": "image,label\nD:\\x\\a.png,cat\nD:\\x\\b.png,dog"}, "", {}, TWO_LABELS),
    "missing file is not replaced": (
        {"cat/1.png": "", "x.csv": "image,label\ncat/1.png,cat\ndog/1.png,dog"},
        "x.csv",
        {},
        "cat/1.png train cat; dog/1.png train dog",
    ),
    "decomposed names": ({NFD_NAME: "", "x.csv": "image,label\né/ü.png,cat"}, "x.csv", {}, f"{NFD_NAME} train cat"),
    "label file agrees": (CLASS_DIRECTORIES | {"x.csv": "image,label\na,0\nb,1"}, "", {}, CLASS_LABELS),
    "label file adds splits": (
        CLASS_DIRECTORIES | {"x.csv": "image,label,split\na,cat,train\nb,dog,test"},
        "",
        {},
        "cat/a.png train cat; dog/b.png test dog",
    ),
    "label file overridden": (
        CLASS_DIRECTORIES | {"x.csv": "image,label\na,cat\nb,cat"},
        "",
        {"label_column": "none"},
        CLASS_LABELS,
    ),
    "own outputs": (
        CLASS_DIRECTORIES
        | {
            "run/audit.csv": "image,finding,given,suggested,score,flagged\ncat/a.png,,cat,dog,1,1",
            "verdicts.csv": "image,verdict,label\ncat/a.png,relabel,dog\ndog/b.png,relabel,dog",
            "predictions.csv": "image,cat,dog,predicted\ncat/a.png,0,1,dog\ndog/b.png,0,1,dog",
        },
        "",
        {},
        CLASS_LABELS,
    ),
}

# name: (files, DATA, a pattern of the message)
REFUSED_CASES = {
    "storage directories alone": ({"images_001/a.png images_002/b.png": ""}, "", "only images_001, images_002"),
    "patient directories": ({"patient001/a.png patient002/b.png": ""}, "", "--label-column none"),
    "images and masks": ({"images/a.png masks/a.png": ""}, "", "no class directories, only images"),
    "split storage directories": ({"stage_2_train_images/a.png stage_2_test_images/b.png": ""}, "", "no class dir"),
    "storage beside other images": ({"images/cat/a.png docs/figure.png": ""}, "", "images among its class dir"),
    "test beside classes": (CLASS_DIRECTORIES | {"test/cat/c.png": ""}, "", "test is a split"),
    "datasets side by side": ({"a/train/x/1.png a/train/y/2.png b/train/x/3.png": ""}, "", "a is a dataset"),
    "cvat xml": (TWO_IMAGES | {"annotations.xml": "<annotations/>"}, "", "annotations.xml is not read"),
    "coco": ({"train2017/a.png val2017/b.png": "", "annotations/x.json": "{}"}, "", "x.json is not read"),
    "label studio json": (TWO_IMAGES | {"x.json": json.dumps([{"image": "a"}])}, "x.json", "JSON Lines"),
    "yolo": ({"train/images/a.png valid/images/b.png": "", "train/labels/a.txt": "0 1 1"}, "", "a.txt is not read"),
    "two label files": (TWO_IMAGES | {"v1.csv": TWO_ROWS, "v2.csv": TWO_ROWS}, "", r"files \(v1.csv, v2.csv\)"),
    "different columns": (
        TWO_IMAGES | {"train.csv": "image,Mass,Edema\na,1,1", "test.csv": "image,Mass\nb,1"},
        "",
        "different columns.*--finding-columns",
    ),
    "malformed test file": (
        TWO_IMAGES | {"train.csv": TWO_ROWS, "test.csv": "image,label\nc,x,y"},
        "",
        "test.csv, line",
    ),
    "image in two files": (
        TWO_IMAGES | {"train.csv": TWO_ROWS, "test.csv": "image,label\na,cat"},
        "",
        "test.csv, line 2 and .*train.csv, line 2.*different splits",
    ),
    "label file disagrees": (
        CLASS_DIRECTORIES | {"x.csv": "image,label\na,cat\nb,cat"},
        "",
        "x.csv.*--label-column none",
    ),
    "label file swaps classes": (CLASS_DIRECTORIES | {"x.csv": "image,label\na,dog\nb,cat"}, "", "x.csv.*disagree"),
    "unknown label column": (TWO_IMAGES | {"x.csv": "image,kind\na,cat"}, "", "x.csv.*--label-column"),
    "isic 2020": (
        TWO_IMAGES | {"train.csv": "image_name,patient_id,diagnosis,target\na,P1,nevus,0\nb,P2,unknown,0"},
        "",
        "'diagnosis', 'target'.*--label-column",
    ),
    "two resolutions": ({"small/a.png large/a.png": "", "x.csv": "image,label\na,cat"}, "x.csv", "--image-directory"),
    "server paths": ({"x.csv": SERVER_ROWS}, "x.csv", "none of the images.*--image-directory"),
    "server paths collide": ({"1.png": "", "x.csv": SERVER_ROWS}, "x.csv", "both match.*--image-directory"),
    "some paths in a split": (
        {"test/a.png more/b.png": "", "x.csv": "image,label\ntest/a.png,cat\nmore/b.png,dog"},
        "x.csv",
        "--split-column none",
    ),
    "overlapping split lists": (
        CLASS_DIRECTORIES | {"train1.txt": "cat/a.png 0", "test2.txt": "cat/a.png 0"},
        "",
        "also in test.*--split-column none",
    ),
    "mimic without splits": ({"mimic-cxr-2.0.0-chexpert.csv": "subject_id,study_id\n1,2"}, "", "split.csv.gz"),
}


@pytest.mark.parametrize("name", READ_CASES)
def test_read_manifest_layout_gives_expected_rows(tmp_path, monkeypatch, name):
    files, data, options, expected = READ_CASES[name]
    monkeypatch.chdir(root := write_files(tmp_path / "dataset", files))
    manifest = read_manifest(root / data, TableOptions(**options))
    labels = get_labels(manifest, manifest.paths)
    actual = [
        f"{path.removeprefix(f'{root}/')} {split} {f'[{",".join(label)}]' if manifest.multilabel else label}"
        for (path, label), split in zip(labels.items(), manifest.splits, strict=True)
    ]
    assert Counter(actual) == Counter(expected.split("; "))


@pytest.mark.parametrize("name", REFUSED_CASES)
def test_read_manifest_ambiguous_layout_raises_short_message(tmp_path, name):
    files, data, pattern = REFUSED_CASES[name]
    root = write_files(tmp_path / "dataset", files)
    with pytest.raises((ValueError, FileNotFoundError), match=pattern) as error:
        read_manifest(root / data)
    assert len(str(error.value).replace(str(root), "")) < 250


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("rsna", "test images have no labels.*detailed_class_info"),
        ("mimic", "negbio.*1 image whose study has no labels"),
        ("chexpert batches", "Ignored train_cheXbert.csv"),
        ("padchest", "1 row with no labels"),
        ("aptos", "1 image with no label: test_images/c.png.*sample_submission.csv, test.csv"),
        ("ham10000", "'lesion_id' as the patient"),
        ("covid radiography", "2 images named as masks"),
        ("tiny imagenet", "2 images in no split's class directory"),
        ("label file agrees", "no labels or splits from x.csv"),
    ],
)
def test_read_manifest_notes_name_ignored_inputs(tmp_path, name, pattern):
    assert re.search(pattern, " ".join(read_manifest(write_files(tmp_path, READ_CASES[name][0])).notes))


@pytest.mark.parametrize(
    ("name", "patients"),
    [
        ("mimic", ["1001", "1001", "1102", "1103"]),
        ("chexpert batches", ["patient01", "patient02", "patient03"]),
        ("padchest", ["7", "8"]),
    ],
)
def test_read_manifest_published_dataset_has_patients(tmp_path, name, patients):
    assert list(read_manifest(write_files(tmp_path, READ_CASES[name][0])).patients) == patients


def test_read_manifest_one_of_several_split_files_notes_the_others(tmp_path):
    write_files(tmp_path, READ_CASES["unlabelled test file"][0])
    assert "Ignored test.csv" in read_manifest(tmp_path / "train.csv").notes[-1]
