"""Writes simulated lidar scans and pictures in the formats of KITTI, nuScenes and SemanticKITTI."""

import math
import pickle
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

#: Length, width and height of each class, in the order of mmdet3d's labels.
KITTI = {"Pedestrian": (0.8, 0.6, 1.7), "Cyclist": (1.8, 0.6, 1.7), "Car": (3.9, 1.6, 1.55)}
NUSCENES = {
    "car": (4.6, 1.9, 1.7),
    "truck": (6.9, 2.5, 2.8),
    "trailer": (12.0, 2.9, 3.9),
    "bus": (10.5, 2.9, 3.5),
    "construction_vehicle": (6.4, 2.8, 3.2),
    "bicycle": (1.7, 0.6, 1.3),
    "motorcycle": (2.1, 0.8, 1.5),
    "pedestrian": (0.7, 0.7, 1.8),
    "traffic_cone": (0.4, 0.4, 1.1),
    "barrier": (0.5, 2.5, 1.0),
}
GROUND = -1.7
#: Where each of nuScenes's cameras looks, in degrees from the lidar's x axis.
CAMERAS = {
    "FRONT": 90,
    "FRONT_RIGHT": 35,
    "FRONT_LEFT": 145,
    "BACK": 270,
    "BACK_LEFT": 200,
    "BACK_RIGHT": 340,
}
INTRINSICS = np.array([[1260.0, 0, 800], [0, 1260, 450], [0, 0, 1]])


def turn(angle: float) -> np.ndarray:
    return np.array(
        [[math.cos(angle), -math.sin(angle), 0], [math.sin(angle), math.cos(angle), 0], [0, 0, 1]]
    )


def lidar_to_camera(degrees: float) -> np.ndarray:
    """A camera's x is right, its y down and its z ahead."""
    matrix = np.eye(4)
    matrix[:3, :3] = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]) @ turn(-math.radians(degrees))
    return matrix


def scene(rng: np.random.Generator, sizes: list, area: tuple, spacing: float) -> tuple[np.ndarray, list]:
    """Points on the ground, and two objects of each class: its label, its box and its points.

    A box has the centre of its base, its size and its heading. `area` is the least and greatest x and y.
    """
    places = np.mgrid[area[0] : area[2] : spacing, area[1] : area[3] : spacing].reshape(2, -1).T + spacing / 2
    objects = []
    for number, place in enumerate(rng.permutation(places)[: 2 * len(sizes)]):
        label, heading = number % len(sizes), rng.uniform(-math.pi, math.pi)
        size, base = sizes[label] * rng.uniform(0.9, 1.1, 3), [*place + rng.uniform(-1, 1, 2), GROUND]
        cube = rng.uniform(-1, 1, (int(60 + 20 * size[0] * size[2]), 3))
        surface = 0.49 * cube / np.abs(cube).max(1, keepdims=True) + [0, 0, 0.5]
        objects.append((label, np.r_[base, size, heading], surface * size @ turn(heading).T + base))
    distance, bearing = rng.choice(np.geomspace(4, 50, 16), 6000), rng.uniform(0, 2 * math.pi, 6000)
    height = GROUND + rng.normal(0, 0.02, 6000)
    return np.c_[distance * np.cos(bearing), distance * np.sin(bearing), height], objects


def create(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_points(path: Path, xyz: np.ndarray, features: int) -> None:
    np.pad(xyz, ((0, 0), (0, features - 3))).astype(np.float32).tofile(create(path))


def describe_kitti(root: Path, name: str, points: np.ndarray, objects: list) -> dict:
    save_points(root / "training/velodyne_reduced" / f"{name}.bin", points, 4)
    camera = {"img_path": "", "lidar2cam": lidar_to_camera(0), "cam2img": np.eye(4)}
    instances = [
        {"bbox_label_3d": label, "bbox_3d": [-y, -z, x, length, height, width, -heading - math.pi / 2]}
        for label, (x, y, z, length, width, height, heading), _ in objects
    ]
    return {"images": {"CAM2": camera}, "plane": [0, -1, 0, -GROUND], "instances": instances}


def describe_nuscenes(root: Path, name: str, points: np.ndarray, objects: list) -> dict:
    save_points(root / "samples/LIDAR_TOP" / f"{name}.bin", points, 5)
    images = {}
    for camera, degrees in CAMERAS.items():
        to_camera, picture = lidar_to_camera(degrees), Image.new("RGB", (1600, 900), "grey")
        seen = points @ (INTRINSICS @ to_camera[:3, :3]).T
        ImageDraw.Draw(picture).point([(u / depth, v / depth) for u, v, depth in seen if depth > 1], "white")
        picture.save(create(root / "samples" / f"CAM_{camera}" / f"{name}.jpg"))
        images[f"CAM_{camera}"] = {"img_path": f"{name}.jpg", "lidar2cam": to_camera, "cam2img": INTRINSICS}
    common = {"velocity": [0.0, 0.0], "bbox_3d_isvalid": True}
    instances = [
        {"bbox_label_3d": label, "bbox_3d": [x, y, z + rest[2] / 2, *rest], "num_lidar_pts": len(own)}
        | common
        for label, (x, y, z, *rest), own in objects
    ]
    return {"images": images, "timestamp": 0.0, "instances": instances}


#: Classes, the area that holds objects, their spacing, values for each point, and what describes a scene.
DATASETS = {
    "kitti": (KITTI, (6, -18, 42, 18), 6, 4, describe_kitti),
    "nuscenes": (NUSCENES, (-42, -42, 42, 42), 14, 5, describe_nuscenes),
}


def write(root: Path, dataset: str, training: int, validation: int) -> None:
    """So many scenes for each split, and the database of objects that training pastes into scenes."""
    classes, area, spacing, features, describe = DATASETS[dataset]
    root.mkdir(parents=True)  # never into a folder that may hold the real data
    rng, database = np.random.default_rng(0), defaultdict(list)
    for split, count in (("train", training), ("val", validation)):
        infos = []
        for index in range(count):
            ground, objects = scene(rng, list(classes.values()), area, spacing)
            points, name = np.concatenate([ground, *(own for *_, own in objects)]), f"{split}{index}"
            lidar = {"lidar_path": f"{name}.bin", "num_pts_feats": features}
            infos.append({"sample_idx": index, "lidar_points": lidar} | describe(root, name, points, objects))
            for number, (label, box, own) in enumerate(objects if split == "train" else ()):
                path, kind = f"objects/{name}_{number}.bin", list(classes)[label]
                save_points(root / path, own - box[:3], features)
                box = np.pad(box, (0, 2 * (dataset == "nuscenes"))).astype(np.float32)  # with its velocity
                entry = {"name": kind, "path": path, "box3d_lidar": box, "num_points_in_gt": len(own)}
                database[kind].append(entry | {"difficulty": 0})
        (root / f"{dataset}_infos_{split}.pkl").write_bytes(
            pickle.dumps({"metainfo": {}, "data_list": infos})
        )
    (root / f"{dataset}_dbinfos_train.pkl").write_bytes(pickle.dumps(dict(database)))


def write_labelled_points(root: Path, training: int, validation: int) -> None:
    """As SemanticKITTI, with a label for each point."""
    root.mkdir(parents=True)
    rng, sizes = np.random.default_rng(0), list(KITTI.values())
    road, classes = 40, (30, 31, 10)  # SemanticKITTI's numbers for the ground and for KITTI's classes
    for split, count in (("train", training), ("val", validation)):
        infos = []
        for index in range(count):
            ground, objects = scene(rng, sizes, (-18, -18, 18, 18), 6)
            parts = [(road, ground), *((classes[label], own) for label, _, own in objects)]
            name = f"{split}{index}"
            save_points(root / f"{name}.bin", np.concatenate([own for _, own in parts]), 4)
            np.concatenate([np.full(len(own), n, np.uint32) for n, own in parts]).tofile(
                root / f"{name}.label"
            )
            lidar = {"lidar_path": f"{name}.bin", "num_pts_feats": 4}
            infos.append(
                {"sample_id": name, "lidar_points": lidar, "pts_semantic_mask_path": f"{name}.label"}
            )
        data = {"metainfo": {}, "data_list": infos}
        (root / f"semantickitti_infos_{split}.pkl").write_bytes(pickle.dumps(data))


def write_drive(path: Path, split: str, frames: int) -> None:
    """A car that drives through one still scene, in the nuScenes format of mmdet3d before 1.0."""
    root, infos = path.parent / split, []
    root.mkdir(parents=True)
    classes, area, spacing, *_ = DATASETS["nuscenes"]
    ground, objects = scene(np.random.default_rng(0), list(classes.values()), area, spacing)
    points = np.concatenate([ground, *(own for *_, own in objects)])
    boxes = np.array([[x, y, z + rest[2] / 2, *rest] for _, (x, y, z, *rest), _ in objects])
    unturned = [1.0, 0, 0, 0]
    for frame in range(frames):
        position, name = np.array([0, 0.25 * frame, 0]), f"{split}{frame}"
        cameras = {
            camera: {
                "data_path": str(root / "samples" / camera / seen["img_path"]),
                "sensor2lidar_rotation": seen["lidar2cam"][:3, :3].T,
                "sensor2lidar_translation": np.zeros(3),
                "cam_intrinsic": INTRINSICS,
            }
            for camera, seen in describe_nuscenes(root, name, points - position, [])["images"].items()
        }
        infos.append(
            {
                "token": name,
                "scene_token": split,
                "frame_idx": frame,
                "prev": "",
                "next": "",
                "timestamp": 500_000 * frame,
                "lidar_path": str(root / "samples/LIDAR_TOP" / f"{name}.bin"),
                "sweeps": [{}] if frame else [],  # a frame without sweeps begins a drive
                "cams": cameras,
                "can_bus": np.zeros(18),
                "lidar2ego_translation": [0.0, 0, 0],
                "lidar2ego_rotation": unturned,
                "ego2global_translation": position,
                "ego2global_rotation": unturned,
                "gt_boxes": boxes - np.pad(position, (0, 4)),
                "gt_names": np.array([list(classes)[label] for label, *_ in objects]),
                "gt_velocity": np.zeros((len(objects), 2)),
                "instance_inds": np.arange(len(objects)),
                "num_lidar_pts": np.array([len(own) for *_, own in objects]),
                "valid_flag": np.ones(len(objects), bool),
            }
        )
    path.write_bytes(pickle.dumps({"infos": infos, "metadata": {"version": "v1.0-trainval"}}))
