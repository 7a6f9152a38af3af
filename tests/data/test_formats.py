"""Tests of the label readers. Each layout encodes the same two points on a 100x50 image."""

import copy
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat
from scipy.sparse import csc_array

from psgcnet.data.dataset import read_dataset
from psgcnet.data.formats import FORMATS, Format, limits, read_annotations
from psgcnet.data.formats.geometry import compute_centroid
from psgcnet.errors import InputError

SIZE = (100, 50)
POINTS = np.array([[10.0, 20.0], [70.0, 30.0]])


def create_cell_array(value):
    """Return a 1x1 MATLAB cell array."""
    cell_array = np.empty((1, 1), object)
    cell_array[0, 0] = value
    return cell_array


def create_image_info(points):
    return {"image_info": create_cell_array({"location": points, "number": len(points)})}


def create_label_studio_result(result_type, **value):
    return {
        "type": result_type,
        "value": value | {result_type: ["car"]},
        "original_width": 100,
        "original_height": 50,
    }


LAYOUTS = {
    "shanghaitech": {
        "train_data/images/IMG_1.jpg": SIZE,
        "train_data/ground_truth/GT_IMG_1.mat": create_image_info(POINTS),
    },
    "shanghaitech, DroneCrowd's frames": {
        "train_data/images/img001001.jpg": SIZE,
        "train_data/ground_truth/GT_img001001.mat": create_image_info(np.c_[POINTS, [1, 2]]),
    },
    "ucf": {"Train/img_1.jpg": SIZE, "Train/img_1_ann.mat": {"annPoints": POINTS}},
    "rsoc": {
        "images/IMG_1.jpg": SIZE,
        "ground_truth/GT_IMG_1.mat": {"center": create_cell_array(POINTS)},
    },
    "dronecrowd": {
        "images/img011003.jpg": SIZE,
        "00011.mat": {"anno": np.uint16([[2, 0, 5, 15, 15, 25], [2, 1, 60, 20, 80, 40]])},
    },
    "npy": {"train/a.jpg": SIZE, "train/a.npy": np.c_[POINTS, [9, 9]]},
    "visdrone": {
        "sequences/00001/00002.jpg": SIZE,
        "annotations/00001.txt": "2,10,20\n2,70,30\n",
        "trainlist.txt": "00001\n",
    },
    "dota": {
        "images/P1.png": SIZE,
        "labelTxt/P1.txt": "imagesource:GoogleEarth\r\ngsd:0.2\r\n5 15 15 15 15 25 5 25 ship 0\r\n"
        "70 20 80 30 70 40 60 30 ship 1\r\n",
    },
    "carpk": {
        "data/Images/a.png": SIZE,
        "data/Annotations/a.txt": "5 15 15 25 1\n60 20 80 40 1\n",
        "data/ImageSets/train.txt": "a\n",
    },
    "jhu": {"train/images/1.jpg": SIZE, "train/gt/1.txt": "10 20 4 4 1 0\n70 30 4 4 2 1\n"},
    "nwpu": {"images/1.jpg": SIZE, "jsons/1.json": {"points": POINTS.tolist(), "boxes": []}},
    "yolo": {
        "images/train/a.jpg": SIZE,
        "labels/train/a.txt": "0 0.1 0.4 0.05 0.05\n1 0.6 0.5 0.8 0.5 0.8 0.7 0.6 0.7\n",
        "data.yaml": "names: [car, van]",
    },
    "csv": {"a.jpg": SIZE, "a.csv": "x,y\n10,20\n70,30\n"},
    "csv, one for all": {
        "photos/a.jpg": SIZE,
        "labels.csv": "label,ymax,xmin,filename,xmax,ymin\n"
        "car,25,5,c:\\users\\x\\photos\\a.jpg,15,15\n"
        "car,40,60,C:\\Users\\x\\photos\\A.JPG,80,20\n",
    },
    "labelme": {
        "a.jpg": SIZE,
        "a.json": {
            "shapes": [
                {"label": "car", "shape_type": "circle", "points": [[10, 20], [14, 20]]},
                {
                    "label": "car",
                    "shape_type": "polygon",
                    "points": [[60, 20], [61, 20], [62, 20], [80, 20], [80, 40], [60, 40]],
                },
            ],
            "imagePath": "a.jpg",
        },
    },
    "cvat": {
        "images/a.jpg": SIZE,
        "annotations.xml": '<annotations><image name="a.jpg" width="100" height="50">'
        '<points label="car" points="10,20"/><tag label="day"/>'
        '<box label="car" xtl="60" ytl="20" xbr="80" ybr="40"/></image></annotations>',
    },
    "labelstudio": {
        "a b.jpg": SIZE,
        "export.json": [
            {
                "data": {"image": "/data/upload/1/0a1b2c3d-a%20b.jpg"},
                "annotations": [
                    {
                        "result": [
                            create_label_studio_result("keypointlabels", x=10, y=40, width=0.3),
                            create_label_studio_result(
                                "rectanglelabels", x=75, y=40, width=20, height=20, rotation=90
                            ),
                        ]
                    },
                    {"result": [], "was_cancelled": True},
                ],
            }
        ],
    },
    "dotdotgoose": {
        "a.jpg": SIZE,
        "p.pnt": {"points": {"a.jpg": {"car": [{"x": 10, "y": 20}, {"x": 70, "y": 30}]}}},
    },
    "coco": {
        "train2017/a.jpg": SIZE,
        "annotations/instances_train2017.json": {
            "images": [{"id": 7, "file_name": "a.jpg", "width": 100, "height": 50}],
            "categories": [{"id": 1, "name": "car"}],
            "annotations": [
                {"image_id": 7, "category_id": 1, "bbox": [5, 15, 10, 10]},
                {"image_id": 7, "category_id": 1, "keypoints": [70, 30, 2, 0, 0, 0]},
                {"image_id": 7, "category_id": 1, "keypoints": [0, 0, 0]},
            ],
        },
    },
    "visdrone, tracking rows": {
        "sequences/00001/00002.jpg": SIZE,
        "annotations/00001.txt": "2,0,5,15,10,10,1,1,0,0\n2,1,60,20,20,20,1,1,0,0\n",
    },
    "visdrone-det": {
        "images/a.jpg": SIZE,
        "annotations/a.txt": "5,15,10,10,1,4,0,0\n60,20,20,20,1,1,0,1,\n",
    },
    "mot": {
        "clip/img1/000001.jpg": SIZE,
        "clip/gt/gt.txt": "1,1,5,15,10,10,1,1,0.8\n1,2,60,20,20,20,1,1,1\n",
        "clip/det/det.txt": "1,-1,1,1,9,9,0.7,-1,-1,-1\n",
    },
    "xy": {"IMG_1.jpg": SIZE, "GT_IMG_1.txt": "10 20\n70.0 30.0\n"},
    "voc": {
        "JPEGImages/a.jpg": SIZE,
        "Annotations/a.xml": "<annotation><filename>old.jpg</filename>"
        "<size><width>0</width><height>0</height></size><object><name>car</name>"
        "<part><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
        "<bndbox><xmin>5</xmin><ymin>15</ymin><xmax>15</xmax><ymax>25</ymax></bndbox></object>"
        "<object><robndbox><cx>70</cx><cy>30</cy></robndbox></object></annotation>",
    },
    "via": {
        "a.jpg": SIZE,
        "via.json": {
            "_via_img_metadata": {
                "a.jpg123": {
                    "filename": "a.jpg",
                    "regions": [
                        {"shape_attributes": {"name": "point", "cx": 10, "cy": 20}},
                        {
                            "shape_attributes": {
                                "name": "polygon",
                                "all_points_x": [60, 80, 70],
                                "all_points_y": [25, 25, 40],
                            },
                            "region_attributes": {"kind": {"car": True}},
                        },
                    ],
                }
            }
        },
    },
    "via, CSV": {
        "a.jpg": SIZE,
        "via.csv": "filename,region_shape_attributes,region_attributes\n"
        'a.jpg,"{""name"":""circle"",""cx"":10,""cy"":20,""r"":3}","{}"\n'
        'a.jpg,"{""name"":""rect"",""x"":60,""y"":20,""width"":20,""height"":20}","{}"\n',
    },
    "imagej": {
        "a.jpg": SIZE,
        "CellCounter_a.xml": "<CellCounter_Marker_File><Marker_Data><Marker_Type><Type>1</Type>"
        "<Marker><MarkerX>10</MarkerX><MarkerY>20</MarkerY></Marker>"
        "<Marker><MarkerX>70</MarkerX><MarkerY>30</MarkerY></Marker>"
        "</Marker_Type></Marker_Data></CellCounter_Marker_File>",
    },
    "labelstudio, JSON-MIN": {
        "a.jpg": SIZE,
        "export.json": [
            {"id": 1, "img": "a.jpg", "updated_at": "2026-01-01", "tag": [{"x": 1, "y": 1}]},
            {
                "id": 1,
                "img": "a.jpg",
                "updated_at": "2026-02-01",
                "tag": [{"x": 10, "y": 40}, {"x": 70, "y": 60}],
                "label": [{"x": 10, "y": 40, "labels": ["car"]}],
            },
        ],
    },
    "csv, HerdNet": {"a.jpg": SIZE, "gt.csv": "images,x,y,labels\na.jpg,10,20,1\na.jpg,70,30,1\n"},
    "csv, corner and size": {
        "a.jpg": SIZE,
        "a.csv": "left,top,width,height\n5,15,10,10\n60,20,20,20\n",
    },
    "csv, center and size": {"a.jpg": SIZE, "a.csv": "cx,cy,w,h\n10,20,10,10\n70,30,20,20\n"},
    "csv, empty box": {
        "a.jpg": SIZE,
        "a.csv": "xmin,ymin,xmax,ymax\n5,15,15,25\n0,0,0,0\n60,20,80,40\n",
    },
    "csv, WKT": {
        "a.jpg": SIZE,
        "a.csv": 'WKT,id\nPOINT (10 20),1\n"POLYGON ((60 20,80 20,80 40,60 40,60 20))",2\n',
    },
    "csv, QGIS without a georeference": {"a.jpg": SIZE, "a.csv": "X,Y\n10,-20\n70,-30\n"},
    "yolo, percent-encoded name": {
        "images/pré.jpg": SIZE,
        "labels/pr%C3%A9.txt": "0 0.1 0.4 0.1 0.1\n0 0 0 0 0\n0 0.7 0.6 0.1 0.1\n",
    },
    "yolo, track IDs": {"a.jpg": SIZE, "a.txt": "0 0.1 0.4 0.1 0.1 1\n0 0.7 0.6 0.1 0.1 27\n"},
    "yolo, pose": {
        "images/a.jpg": SIZE,
        "labels/a.txt": "0 0.2 0.5 0.3 0.3 0.1 0.4\n0 0.7 0.6 0.1 0.1 0 0\n",
        "birds-pose.yaml": "train: images\nkpt_shape: [1, 2]\nnames: [bird]",
    },
    "yolo, pose without kpt_shape": {
        "a.jpg": SIZE,
        "a.txt": "0 0.2 0.5 0.3 0.3 0.1 0.4 2 0.9 0.9 0\n0 0.6 0.6 0.3 0.1 0.6 0.6 1 0.8 0.6 2\n",
    },
}


SQUARE = [[60, 20], [80, 20], [80, 40], [60, 40]]

# Valid files with the shapes and optional fields that LAYOUTS lacks: name to content and points.
SHAPE_FILES = {
    "labelme.json": (
        {
            "shapes": [
                {"shape_type": "point", "points": [[10, 20]]},
                {"shape_type": "rectangle", "points": [[60, 20], [80, 40]]},
            ],
            "imageWidth": 100,
            "imageHeight": 50,
        },
        POINTS,
    ),
    "cvat.xml": (
        '<annotations><image name="a.jpg"><ellipse cx="10" cy="20"/>'
        '<skeleton><points points="5,20"/><points points="15,20"/>'
        '<points points="0,0" outside="1"/></skeleton>'
        '<polyline points="5,15;15,25"/><mask left="60" top="20" width="20" height="20"/>'
        '<polygon points="60,20;80,20;80,40;60,40"/></image></annotations>',
        POINTS[[0, 0, 0, 1, 1]],
    ),
    "label_studio.json": (
        {
            "data": {"photo": "a.jpg"},
            "annotations": [
                {
                    "updated_at": "2026-02-01",
                    "result": [
                        {"id": "a", "value": {"x": 10, "y": 20}, "parentID": "b"},
                        {"id": "b", "value": {"points": SQUARE}},
                        {"id": "b", "value": {"points": SQUARE, "labels": ["car"]}},
                    ],
                },
                {"updated_at": "2026-01-01", "result": []},
            ],
        },
        POINTS / 100,
    ),
    "coco.json": (
        {
            "images": [{"id": 1, "file_name": "a.jpg"}],
            "annotations": [
                {"image_id": 1, "segmentation": [[60, 20, 80, 20, 80, 40, 60, 40]], "iscrowd": 0},
                {"image_id": 1, "bbox": [0, 0, 9, 9], "iscrowd": 1},
            ],
        },
        POINTS[1:],
    ),
    "coco_default.json": (
        {
            "images": [{"id": 1, "file_name": "a.jpg"}],
            "annotations": [
                {
                    "image_id": 1,
                    "iscrowd": 1,
                    "segmentation": {"size": [4, 3], "counts": [5, 2, 5]},
                },
                {"image_id": 1, "segmentation": {"size": [4, 3], "counts": "525"}},
                {"image_id": 1, "bbox": [0, 0, 0, 0]},
            ],
        },
        [[1.5, 2], [1.5, 2]],
    ),
    "labelme_groups.json": (
        {
            "shapes": [
                {
                    "label": "cow",
                    "group_id": 0,
                    "shape_type": "rectangle",
                    "points": [[0, 10], [15, 30]],
                },
                {
                    "label": "cow",
                    "group_id": 0,
                    "shape_type": "rectangle",
                    "points": [[15, 10], [20, 30]],
                },
                {"label": "nose", "group_id": 0, "shape_type": "point", "points": [[1, 11]]},
            ]
        },
        POINTS[:1],
    ),
    "cvat_groups.xml": (
        '<annotations><image name="a.jpg"><box xtl="0" ytl="10" xbr="15" ybr="30" group_id="1"/>'
        '<polygon points="15,10;20,10;20,30;15,30" group_id="1"/>'
        '<mask left="69" top="29" width="4" height="2" rle="0, 2, 2, 2, 2" group_id="0"/>'
        "</image></annotations>",
        POINTS,
    ),
    "feature.geojson": (
        {"type": "Feature", "geometry": {"type": "Point", "coordinates": [10, 20]}},
        POINTS[:1],
    ),
    "nwpu.json": ({"points": [{"x": 10, "y": 20}, {"x": 70, "y": 30}]}, POINTS),
    "map.geojson": (
        {
            "crs": {"properties": {"name": "EPSG:32611"}},
            "features": [
                {"geometry": None, "properties": {"Species": "oak"}},
                {"geometry": {"type": "Point", "coordinates": [10, 20, 5]}},
                {"geometry": {"type": "MultiPoint", "coordinates": [[10, 20]]}},
                {"geometry": {"type": "Polygon", "coordinates": [SQUARE]}},
                {"geometry": {"type": "MultiPolygon", "coordinates": [[SQUARE]]}},
            ],
        },
        POINTS[[0, 0, 1, 1]],
    ),
}


def assert_has_expected_points(dataset):
    assert [str(problem) for problem in dataset.problems] == []
    (sample,) = dataset.samples
    np.testing.assert_allclose(sample.points, POINTS, atol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_detected_and_read(write_files, layout):
    dataset = read_dataset(write_files(LAYOUTS[layout]))
    assert dataset.format == layout.split(",")[0]
    assert_has_expected_points(dataset)


@pytest.mark.parametrize("name", SHAPE_FILES)
def test_each_shape_becomes_its_center(write_files, name):
    content, expected = SHAPE_FILES[name]
    ((record,),) = read_annotations(write_files({name: content}) / name).values()
    np.testing.assert_allclose(record.points, expected)


@pytest.mark.parametrize(
    "vertices", [[[0, 0], [1, 1], [5, 5]], [[0, 0], [10, 10], [10, 0], [0, 10.1]]]
)
def test_centroid_of_degenerate_polygon_is_vertex_mean(vertices):
    np.testing.assert_allclose(compute_centroid(vertices), np.mean(vertices, axis=0))


def test_every_format_is_tested_and_documented(project_root):
    assert set(FORMATS) - set(LAYOUTS) == {"geojson", "shapefile", "geopackage"}
    documentation = (project_root / "docs/data.md").read_text(encoding="utf-8")
    assert [name for name in FORMATS if f"`{name}`" not in documentation] == []


def test_label_file_finds_images_in_sibling_directory(write_files):
    label_path = write_files(LAYOUTS["coco"]) / "annotations/instances_train2017.json"
    assert_has_expected_points(read_dataset(label_path))


def test_yolo_class_names_come_from_data_yaml(write_files):
    dataset = read_dataset(write_files(LAYOUTS["yolo"]), labels=["VAN"])
    assert dataset.classes == {"car": 1, "van": 1}
    np.testing.assert_allclose(dataset.samples[0].points, POINTS[1:])


@pytest.mark.parametrize("content", ["names: [car", "names: 3", "[]", "", "names: 2026-13-01"])
def test_malformed_data_yaml_raises_input_error(write_files, content):
    with pytest.raises(InputError, match=r"a\.txt: .*data\.yaml"):
        read_dataset(write_files(LAYOUTS["yolo"] | {"data.yaml": content}))


def test_label_studio_part_classes_are_counted_only_if_selected(write_files):
    wheel = {"value": {"x": 10, "y": 40, "labels": ["wheel"]}, "parentID": "1"}
    car = {"value": {"x": 70, "y": 60, "labels": ["car"]}}
    task = {"data": {"image": "a.jpg"}, "annotations": [{"result": [wheel, car]}]}
    dataset = read_dataset(write_files({"a.jpg": SIZE, "export.json": [task]}))
    np.testing.assert_allclose(dataset.samples[0].points, POINTS[1:])
    np.testing.assert_allclose(dataset.select_classes(["wheel"]).samples[0].points, POINTS[:1])


def create_geojson(positions, crs):
    features = [{"geometry": {"type": "Point", "coordinates": position}} for position in positions]
    return {"features": features, "crs": {"properties": {"name": crs}} if crs else None}


@pytest.mark.parametrize("crs", [None, "urn:ogc:def:crs:EPSG::3857", "EPSG:32611"])
def test_geojson_is_transformed_from_its_crs(write_files, write_raster, crs):
    from rasterio.warp import transform

    write_raster("a.tif", np.ones((50, 100, 3), np.uint8))
    eastings, northings = (POINTS * [0.5, -0.5] + [500_000, 3_750_000]).T
    positions = np.transpose(transform("EPSG:32611", crs or "EPSG:4326", eastings, northings))
    directory = write_files({"trees.geojson": create_geojson(positions.tolist(), crs)})
    assert_has_expected_points(read_dataset(directory))


@pytest.mark.parametrize("crs", [None, "EPSG:0", "EPSG:1", "EPSG:999999999", "ESRI:a", "OGC:none"])
def test_geojson_with_wrong_crs_is_reported(write_files, write_raster, crs):
    write_raster("a.tif", np.ones((50, 100, 3), np.uint8))
    directory = write_files({"a.geojson": create_geojson([[500_005, 3_749_990]], crs)})
    with pytest.raises(InputError, match=r"a\.geojson: its coordinates cannot be transformed"):
        read_dataset(directory).raise_for_errors()


@pytest.mark.parametrize(
    "content",
    [
        "x;y\r\n10,0;20,0\r\n70;30\r\n",
        b"\xef\xbb\xbfX,Y\n10,20\n70,30",
        "x\ty\n10\t20\n70\t30\n".encode("utf-16"),
        "Zählung;;\n;;\nY (px);note;X (px)\n20;é;10\n;;\n30;;70\n".encode("cp1252"),
        'Survey, 2026\n\n"id", "y", "x"\n1, "20,0", 10\n\n2, 30, 7e1,,\n',
        "sep=;\nx;y\r10;20\rx;y\r70;30\r",
    ],
)
def test_spreadsheet_csv_dialects(write_files, content):
    assert_has_expected_points(read_dataset(write_files({"a.jpg": SIZE, "A.CSV": content})))


@pytest.mark.parametrize(
    "content",
    [
        'x,y\n"1,270",2.5\nTotal,2.5',
        "x;y\n1.270;2,5",
        "x;y\n1\xa0270,0;2,500",
        "x;y\n1270,000;2,500",
    ],
)
def test_csv_thousands_separators(write_files, content):
    (record,) = read_annotations(write_files({"a.csv": content}) / "a.csv")["csv"]
    assert record.points.tolist() == [[1270, 2.5]]


COORDINATES = st.floats(0, 9999).map(lambda value: round(value, 3))


@given(
    points=st.lists(st.lists(COORDINATES, min_size=2, max_size=2), max_size=9),
    delimiter=st.sampled_from(";\t|"),
    columns=st.permutations(["X", "y", "note"]),
    decimal_separator=st.sampled_from(".,"),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_csv_round_trip(tmp_path, points, delimiter, columns, decimal_separator, newline):
    lines = [delimiter.join(columns)]
    for x, y in points:
        cells = {"X": str(x), "y": str(y), "note": "a b"}
        lines.append(delimiter.join(cells[column] for column in columns))
    path = tmp_path / "a.csv"
    path.write_bytes(newline.join(lines).replace(".", decimal_separator).encode())

    (record,) = read_annotations(path)["csv"]
    assert record.points.tolist() == points


@pytest.mark.parametrize(
    ("name", "content", "row", "cause"),
    [
        ("a.csv", "x,y\n10,20\nten,30\n", 3, "has 'ten' for x"),
        ("a.csv", "x,y\n10,\n", 2, "has '' for y"),
        ("a.csv", "x,y\n10,5,20,5\n", 2, "has more cells (4) than the header (2)"),
        ("a.csv", "x;y\n1.270;20\n", 2, "thousands or decimals"),
        ("a.csv", "x,y,x\n1,2,3\n", 1, "two columns for x"),
        ("a.csv", "x,y,w,h\n1,2,3,4\n", 1, "corner or the center"),
        ("a.csv", "x,y,width,height\n1,2,3,4\n", 1, "corner or the center"),
        ("a.csv", 'wkt\n"LINESTRING (0 0,1 1)"', 2, "unsupported geometry type 'LineString'"),
        ("a.csv", "wkt\nPOINT (1)", 2, "not a WKT point"),
        ("a.json", {"shapes": [{"shape_type": "cuboid", "points": SQUARE}]}, None, "'cuboid'"),
        (
            "a.json",
            {"data": {}, "annotations": [{"result": [{"value": {"vertices": []}}]}]},
            None,
            "unsupported region",
        ),
        ("a.xml", "<annotation><object><polygon/></object></annotation>", None, "<bndbox>"),
        ("a.txt", "0 0.1 0.4 0.1 0.1 7.5 0.2\n", 1, "not a fraction"),
        ("a.csv", "10,20\n70,30\n", None, "has no header"),
        ("a.txt", "0 0.1 0.4 0.1 0.1\n0 0.1\n", 2, "got '0 0.1'"),
        ("a.json", '{"shapes": [{"lab', None, "cannot be read as JSON"),
        ("a.json", {"shapes": [{"label": "car"}]}, None, "no 'points'"),
        ("a.json", {"shapes": [{"points": 7}]}, None, "'points' must be a list, got 7"),
        ("a.json", "[" * 200_000, None, "nested too deeply"),
        ("a.json", {"features": [], "crs": {"properties": {"name": "a/b"}}}, None, "unknown CRS"),
        ("a.geojson", create_geojson([], "EPSG:abc"), None, "unknown CRS 'EPSG:abc'"),
        ("a.npy", np.array([{"x": 1}], object), None, "array of numbers"),
        ("a.mat", {"annPoints": "text"}, None, "N x 2"),
        ("a.mat", {"anno": np.zeros((2, 6, 2))}, None, "N x 6"),
        ("a.mat", {"anno": np.zeros((2, 6))}, None, "sequence number, got 'a'"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', None, "entities"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_malformed_file_error_has_path_row_and_cause(write_files, name, content, row, cause):
    directory = write_files({"a.jpg": SIZE, name: content})
    with pytest.raises(InputError) as raised:
        read_dataset(directory)
    assert (raised.value.path, raised.value.row) == (directory / name, row)
    assert cause in raised.value.cause


@pytest.mark.parametrize(
    ("module", "limit_name"), [(limits, "MAX_FILE_BYTES"), (limits, "MAX_POINTS")]
)
def test_file_over_limit_is_rejected(write_files, monkeypatch, module, limit_name):
    monkeypatch.setattr(module, limit_name, 1)
    with pytest.raises(InputError, match=r"a\.csv: \w+ over .*split it"):
        read_dataset(write_files(LAYOUTS["csv"]))


@pytest.mark.parametrize("error_type", [AttributeError, KeyError, TypeError, ValueError])
def test_bug_in_reader_propagates(write_files, monkeypatch, error_type):
    def raise_error(path, content):
        raise error_type("a bug")

    monkeypatch.setitem(FORMATS, "csv", Format(raise_error, (".csv",)))
    with pytest.raises(error_type) as raised:
        read_dataset(write_files(LAYOUTS["csv"]))
    assert raised.type is error_type


# The mutation tests change valid files. A reader must return valid records or raise InputError.

VALID_FILES = [
    (name.split("/")[-1], content) for files in LAYOUTS.values() for name, content in files.items()
]
VALID_FILES += [(name, content) for name, (content, _) in SHAPE_FILES.items()]

DELETE = object()
JSON_REPLACEMENTS = [DELETE, None, True, 0, -1.5, 10**400, float("inf"), float("nan"), "", "text"]
JSON_REPLACEMENTS += [[], [1], [None, "a"], [[]], [[1, 2], [3]], [{}], {}, {"x": 1}]
XML_REPLACEMENTS = [DELETE, "", "text", "nan", "1e999", "1", "1,2,3", "1,2;"]
MATLAB_VALUES = [
    "text",
    7,
    np.empty((0, 0)),
    np.ones((2, 1)),
    np.ones((2, 6)),
    np.ones((2, 6, 2)),
    np.full((2, 6), np.nan),
    np.ones((2, 6), complex),
    csc_array(np.ones((2, 6))),
    {},
    {"location": "text"},
]


def select_valid_files(*suffixes):
    return [(name, content) for name, content in VALID_FILES if name.endswith(suffixes)]


def assert_read_or_rejected(path):
    """Return whether the file was rejected. Any exception but InputError fails the test."""
    try:
        records_by_format = read_annotations(path)
    except InputError as error:
        assert error.path == path
        assert error.remedy
        assert "\n" not in str(error)
        return True
    for records in records_by_format.values():
        for record in records:
            assert isinstance(record.image_name, str)
            assert record.points.dtype == np.float64
            assert record.points.shape == (len(record.get_class_names()), 2)
    return False


def generate_json_mutations(value):
    """Yield copies of a JSON value in which one descendant is replaced or deleted."""
    if not isinstance(value, dict | list):
        return
    for key in value.keys() if isinstance(value, dict) else range(len(value)):
        for replacement in [*JSON_REPLACEMENTS, *generate_json_mutations(value[key])]:
            mutated = copy.copy(value)
            if replacement is DELETE:
                del mutated[key]
            else:
                mutated[key] = replacement
            yield mutated


def generate_xml_mutations(text):
    """Yield copies of an XML document in which one attribute or text is replaced or deleted."""
    root = ElementTree.fromstring(text)
    for element in root.iter():
        for key, original in list(element.attrib.items()):
            for replacement in XML_REPLACEMENTS:
                if replacement is DELETE:
                    del element.attrib[key]
                else:
                    element.set(key, replacement)
                yield ElementTree.tostring(root, encoding="unicode")
            element.set(key, original)
        if original := element.text:
            for replacement in XML_REPLACEMENTS:
                element.text = None if replacement is DELETE else replacement
                yield ElementTree.tostring(root, encoding="unicode")
            element.text = original


@pytest.mark.parametrize(
    ("name", "content"), select_valid_files(".json", ".geojson", ".pnt", ".xml")
)
def test_structural_mutation_raises_only_input_error(tmp_path, name, content):
    if name.endswith(".xml"):
        mutations = generate_xml_mutations(content)
    else:
        mutations = map(json.dumps, generate_json_mutations(content))
    rejections = []
    for text in mutations:
        (tmp_path / name).write_text(text)
        rejections.append(assert_read_or_rejected(tmp_path / name))
    assert set(rejections) == {False, True}


@pytest.mark.parametrize("variable", ["image_info", "annPoints", "center", "anno"])
def test_unexpected_matlab_value_raises_only_input_error(tmp_path, variable):
    path = tmp_path / "00011.mat"
    rejections = []
    for value in MATLAB_VALUES:
        for content in (value, create_cell_array(value), create_cell_array({"location": value})):
            savemat(path, {variable: content})
            rejections.append(assert_read_or_rejected(path))
    assert set(rejections) == {False, True}


def test_error_that_quotes_a_line_break_is_one_line(write_files):
    results = [{"id": "a", "value": {"poin\nts": [[60, 20]]}}]
    task = {"data": {"photo": "a.jpg"}, "annotations": [{"result": results}]}
    assert assert_read_or_rejected(write_files({"a.json": [task]}) / "a.json")


@settings(max_examples=400)
@given(
    file=st.sampled_from(select_valid_files(".txt", ".csv", ".json", ".geojson", ".pnt", ".xml")),
    position=st.integers(0, 600),
    deleted_count=st.integers(0, 9),
    inserted=st.text('01-.,;e"[]{}<>\n\0 x', max_size=4),
)
def test_text_mutation_raises_only_input_error(tmp_path, file, position, deleted_count, inserted):
    name, content = file
    text = content if isinstance(content, str) else json.dumps(content)
    start = position % len(text)
    (tmp_path / name).write_text(text[:start] + inserted + text[start + deleted_count :])
    assert_read_or_rejected(tmp_path / name)


@pytest.mark.parametrize(
    ("directory", "options", "image_count", "point_count"),
    [
        ("shanghaitech/part_B", [], 716, 88272),
        ("urban_trees", [], 474, 24560),
        ("dota", ["--label", "ship"], 2, 531),
        ("label_tools/dotdotgoose", [], 1, 59),
        ("label_tools/labelme", [], 1, 8),
        ("label_tools/coco_keypoints", [], 2, 2),
    ],
)
def test_public_dataset_totals(
    run_cli, shared_data_directory, directory, options, image_count, point_count
):
    if directory == "urban_trees":
        pytest.importorskip("rasterio")
    result = run_cli("check", shared_data_directory / directory, "--json", *options)
    assert result.returncode == 0
    summary = json.loads(result.stdout)
    assert (summary["images"], summary["points"]) == (image_count, point_count)


@pytest.mark.parametrize(
    ("name", "point_count"),
    [
        ("label_tools/cvat/annotations.xml", 12),
        ("label_tools/label_studio/export.json", 4),
        ("ucf_qnrf/img_0001_ann.mat", 977),
        ("dronecrowd_labels/00011.mat", 61638),
    ],
)
def test_public_label_file_totals(shared_data_directory, name, point_count):
    (records,) = read_annotations(shared_data_directory / name).values()
    assert sum(len(record.points) for record in records) == point_count


def test_urban_trees_geojson_matches_csv(shared_data_directory):
    from scipy.spatial import KDTree

    pytest.importorskip("rasterio")
    directory = shared_data_directory / "urban_trees"
    csv_points = {sample.name: sample.points for sample in read_dataset(directory).split("test")}
    geojson_samples = read_dataset(directory, format="geojson").samples
    assert len(geojson_samples) == 48
    for sample in geojson_samples:
        expected = csv_points[sample.name]
        assert len(sample.points) == len(expected)
        distances, _ = KDTree(expected).query(sample.points, p=np.inf)
        assert distances.max() <= 1
