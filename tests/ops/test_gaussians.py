import importlib
import importlib.util
import math
import pickle
import re
import sys
import types
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import special
from scipy.spatial.transform import Rotation

import hyperacc
from hyperacc import ops
from hyperacc.guard import probe
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.rasterizer.gaussians import blend, harmonics, tiles
from tests.helpers import ROOT, close, feature, on_threads, only, ran, run

NAME = "diff_gaussian_rasterization"
INTERPRETED = ["triton"] if importlib.util.find_spec("triton") and not torch.cuda.is_available() else []
every_backend = pytest.mark.parametrize("backend", ["reference", "cpu", *INTERPRETED])
BACKGROUND = torch.tensor([0.1, 0.5, 0.8])
VIEW = torch.tensor([[0.8, 0, 0.6, 0.1], [0.36, 0.8, -0.48, -0.2], [-0.48, 0.6, 0.64, 3], [0, 0, 0, 1]])


@pytest.fixture(autouse=True)
def no_extension():
    yield
    sys.modules.pop(NAME, None)


def camera_of(width=29, height=21, view=VIEW):
    return ops.Camera.pinhole(view, width, height, (0.9 * width, 1.1 * height))


def scene_of(count, seed=0, size=0.3):
    make = Maker(torch.float32, seed=seed)
    return {
        "means": make.uniform(-1.5, 1.5, count, 3, grad=False),
        "opacities": make.uniform(0, 1.2, count, grad=False).clamp(max=1),
        "scales": make.uniform(size / 10, size, count, 3, grad=False),
        "rotations": F.normalize(make(count, 4, grad=False)),
        "harmonics": 0.5 * make(count, 16, 3, grad=False),
        "means2d": torch.zeros(count, 3),
    }


def covariances_of(scene):
    axes = (
        Rotation.from_quat(scene["rotations"][:, [1, 2, 3, 0]]).as_matrix() * scene["scales"][:, None].numpy()
    )
    return torch.tensor(axes @ axes.transpose(0, 2, 1))


def precomputed(scene):
    kept = {name: scene[name] for name in ("means", "opacities", "means2d")}
    covariances = covariances_of(scene).flatten(1)[:, [0, 1, 2, 4, 5, 8]].float()
    return kept | {"covariances": covariances, "colors": scene["harmonics"][:, 0].abs()}


def observe(scene, camera, dtype=torch.float32, **options):
    """The four results, then a gradient for each tensor of the scene."""

    def draw(*tensors):
        named = dict(zip(scene, tensors, strict=True))
        return ops.rasterize_gaussians(camera=camera, background=BACKGROUND, **named, **options)

    def grads(outputs):
        return [g.to(dtype) for g in probe.random_grads([y.float() for y in outputs])]

    return probe.evaluate(draw, [t.detach().to(dtype).requires_grad_() for t in scene.values()], grads)


def all_close(actual, expected, tolerance=1e-4):
    for got, want in zip(actual, expected, strict=True):
        close(got.double(), want.double(), tolerance)


def scipy_basis(rays):
    polar, azimuth = np.arccos(rays[:, 2] / np.linalg.norm(rays, axis=1)), np.arctan2(rays[:, 1], rays[:, 0])
    columns = []
    for band in range(4):
        for m in range(-band, band + 1):
            wave = np.sin(-m * azimuth) if m < 0 else np.cos(m * azimuth)
            size = (
                (2 if m else 1) * (2 * band + 1) / (4 * np.pi) / special.poch(band - abs(m) + 1, 2 * abs(m))
            )
            columns.append(np.sqrt(size) * special.lpmv(abs(m), band, np.cos(polar)) * wave)
    return np.stack(columns, 1)


def one_at_a_time(scene, camera, antialiasing):
    """The method in NumPy, with none of our code: each Gaussian in turn is painted over its tiles."""
    view, means = VIEW.double().numpy(), scene["means"].double().numpy()
    size, tangents = np.array([camera.width, camera.height]), np.array([camera.tan_x, camera.tan_y])
    focal, local = size / (2 * tangents), means @ view[:3, :3].T + view[:3, 3]
    basis = scipy_basis(means + view[:3, :3].T @ view[:3, 3])
    colors = np.maximum(np.einsum("nk,nkc->nc", basis, scene["harmonics"]) + 0.5, 0)
    pixels = np.stack(np.meshgrid(*map(np.arange, size)), -1)
    planes, light, done = np.zeros((4, *size[::-1])), np.ones(size[::-1]), np.zeros(size[::-1], bool)
    radii, covariances = np.zeros(len(means)), covariances_of(scene).numpy()
    for i in [i for i in np.argsort(local[:, 2]) if local[i, 2] > 0.2]:
        slopes, depth = local[i, :2] / local[i, 2], local[i, 2]
        held = np.clip(slopes, -1.3 * tangents, 1.3 * tangents)
        jacobian = focal[:, None] / depth * np.c_[np.eye(2), -held] @ view[:3, :3]
        sharp = jacobian @ covariances[i] @ jacobian.T
        blurred, center = sharp + 0.3 * np.eye(2), focal * slopes + size / 2 - 0.5
        low, high = np.linalg.eigvalsh(blurred)
        radius = np.ceil(3 * np.sqrt(max(high, (low + high) / 2 + 0.1**0.5)))
        reached = (
            (pixels // 16 >= (center - radius) // 16) & (pixels // 16 < (center + radius + 15) // 16)
        ).all(-1)
        radii[i] = radius * reached.any()
        dimming = np.sqrt(np.linalg.det(sharp) / np.linalg.det(blurred)) if antialiasing else 1
        squared = np.einsum("yxi,ij,yxj->yx", pixels - center, np.linalg.inv(blurred), pixels - center)
        alpha = np.minimum(0.99, float(scene["opacities"][i]) * dimming * np.exp(-squared / 2))
        alpha *= reached & (alpha >= 1 / 255)
        done |= light * (1 - alpha) < 1e-4
        planes += np.r_[colors[i], 1 / depth][:, None, None] * alpha * light * ~done
        light *= 1 - alpha * ~done
    image = planes[:3] + light * BACKGROUND[:, None, None].numpy()
    return [torch.tensor(a) for a in (image, radii, planes[3:], light[None])], done.any()


@every_backend
def test_harmonics_match_scipy(backend):
    rays, coefficients = torch.randn(40, 3), torch.randn(40, 16, 3)
    for degree in range(4):
        used = (degree + 1) ** 2
        expected = np.einsum("nk,nkc->nc", scipy_basis(rays.numpy())[:, :used], coefficients[:, :used]) + 0.5
        with use_backend(backend):
            actual = harmonics.shade(
                coefficients, rays, torch.zeros(3), torch.ones(40, dtype=torch.bool), degree
            )
        close(actual, torch.tensor(expected).float().clamp(min=0))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(("size", "antialiasing"), [(0.1, True), (0.8, False)])
def test_pictures_match_numpy(backend, size, antialiasing):
    scene, camera = scene_of(150, size=size), camera_of(53, 37)
    scene["means"][::7] *= 4
    expected, saturated = one_at_a_time(scene, camera, antialiasing)
    assert saturated == (size > 0.5) and 0 < expected[1].count_nonzero() < 150
    with use_backend(backend):
        all_close(observe(scene, camera, antialiasing=antialiasing)[:4], expected)


@pytest.mark.parametrize("form", [dict, precomputed])
def test_the_reference_gradient_is_the_derivative(form):
    scene = form(scene_of(6))
    del scene["means2d"]

    def draw(view, background, *tensors):
        named = dict(zip(scene, tensors, strict=True))
        camera = camera_of(18, 9, view)
        image, _, *others = ops.rasterize_gaussians(
            camera=camera, background=background, antialiasing=True, **named
        )
        return torch.cat([image, *others])

    inputs = [t.double().requires_grad_() for t in (VIEW, BACKGROUND, *scene.values())]
    assert torch.autograd.gradcheck(draw, inputs, fast_mode=True)


@pytest.mark.parametrize(("backend", "count"), [("cpu", 200), *[(name, 12) for name in INTERPRETED]])
@pytest.mark.parametrize(
    ("form", "size", "antialiasing"), [(dict, 0.9, False), (dict, 0.1, True), (precomputed, 0.3, True)]
)
def test_kernels_match_float64(backend, count, form, size, antialiasing):
    scene = form(scene_of(count, 1, size))
    scene["means"][::3] *= 2
    with use_backend(backend):
        assert ops.backend_for(scene["means"]) == backend
        actual = observe(scene, camera_of(), antialiasing=antialiasing)
    all_close(actual, observe(scene, camera_of(), torch.float64, antialiasing=antialiasing))


@every_backend
def test_a_long_list_stops_when_its_tile_is_opaque(backend):
    scene, camera = scene_of(70, size=9), camera_of(6, 5)
    scene["means"] *= 0.2
    with use_backend(backend):
        actual = observe(scene, camera)
    all_close(actual, observe(scene, camera, torch.float64))
    assert (actual[1] > 0).all() and 3 < actual[5].count_nonzero() < 60


def test_the_camera_can_be_learned_in_float32():
    def gradient(dtype):
        view, scene = (
            VIEW.to(dtype).clone().requires_grad_(),
            {n: t.to(dtype) for n, t in scene_of(20).items()},
        )
        scene["means"][0] = math.nan
        return torch.autograd.grad(
            ops.rasterize_gaussians(camera=camera_of(view=view), **scene).image.sum(), view
        )

    all_close(gradient(torch.float32), gradient(torch.float64))


def test_means2d_gets_the_gradient_of_a_shift_in_clip_space():
    scene, shift = scene_of(20), torch.zeros(2, requires_grad=True)
    scene["means2d"].requires_grad_()
    camera = camera_of()
    moved = replace(
        camera, projection=camera.projection + F.pad(shift, (0, 2))[:, None] * camera.projection[3]
    )
    image = ops.rasterize_gaussians(camera=moved, **scene).image
    image.backward(torch.randn_like(image))
    close(scene["means2d"].grad.sum(0), F.pad(shift.grad, (0, 1)))


def test_many_threads_give_the_same_bits():
    scene, camera = scene_of(40_000, size=0.02), camera_of(160, 120)
    alone = observe(scene, camera)
    assert all(map(torch.equal, on_threads(3, lambda: observe(scene, camera)), alone))


def test_compiled_code_and_autocast_get_the_same_picture(fresh_compiler):
    def draw():
        return ops.rasterize_gaussians(camera=camera, **scene).image.clamp_(0, 1)

    scene, camera = scene_of(20), camera_of()
    assert torch.equal(torch.compile(draw, backend="aot_eager")(), draw())
    with use_backend("reference"), torch.autocast("cpu"):
        narrow = draw()
    close(narrow, draw())


@every_backend
@pytest.mark.parametrize("count", [0, 5])
def test_no_gaussians_or_all_behind_the_camera(backend, count):
    scene = scene_of(count)
    scene["means"] -= 9 * VIEW[2, :3]
    with use_backend(backend):
        image, radii, inverse_depth, light, *grads = observe(scene, camera_of())
    assert torch.equal(image, BACKGROUND[:, None, None].expand(3, 21, 29))
    assert radii.tolist() == [0] * count and not inverse_depth.any() and (light == 1).all()
    assert all(torch.equal(g, torch.zeros_like(t)) for g, t in zip(grads, scene.values(), strict=True))


@every_backend
@pytest.mark.parametrize("form", [dict, precomputed])
def test_gaussians_that_are_not_finite_are_left_out(backend, form):
    scene = form(scene_of(14))
    geometry = [
        name for name in scene if name in ("means", "opacities", "scales", "rotations", "covariances")
    ]
    for row in range(10):
        scene[geometry[row // 2 % len(geometry)]].view(14, -1)[row, 0] = (math.nan, math.inf)[row % 2]
    scene["harmonics" if form is dict else "colors"][0] = math.nan
    with use_backend(backend):
        actual = observe(scene, camera_of(), antialiasing=True)
    expected = observe({name: t[10:] for name, t in scene.items()}, camera_of(), antialiasing=True)
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if index not in (0, 2, 3):
            want = torch.cat([want.new_zeros(10, *want.shape[1:]), want])
        close(got, want, 1e-4)


wild = st.floats(width=32) | st.sampled_from([0.0, -1.0, 1e-30, 1e4, 1e10, 1e19, -3e38, math.inf, math.nan])
damage = st.lists(st.tuples(st.integers(0, 10**6), wild), max_size=12)
sides = st.integers(1, 50)


def damaged(tensors, changes):
    tensors = [t for t in tensors if t.numel()]
    for place, value in changes if tensors else ():
        flat = tensors[place % len(tensors)].view(-1)
        flat[place // len(tensors) % len(flat)] = value


@given(st.integers(0, 20), sides, sides, damage, st.booleans(), st.booleans())
def test_any_geometry_gives_a_finite_picture(count, width, height, changes, given_covariances, antialiasing):
    scene = precomputed(scene_of(count)) if given_covariances and count else scene_of(count)
    damaged([t for name, t in scene.items() if name not in ("harmonics", "colors")], changes)
    image, radii, _, light, *grads = observe(scene, camera_of(width, height), antialiasing=antialiasing)
    assert image.isfinite().all() and ((light >= 1e-4) & (light <= 1)).all() and (radii >= 0).all()
    assert not any(grad[radii == 0].any() for grad in grads)


@given(sides, sides, damage)
def test_any_camera_and_colours_stay_in_bounds(width, height, changes):
    scene, camera = scene_of(11), camera_of(width, height, VIEW.clone())
    damaged([camera.view, camera.projection, camera.position, scene["harmonics"]], changes)
    light = observe(scene, camera)[3]
    assert ((light >= 1e-4) & (light <= 1)).all()


@given(st.integers(1, 60), sides, sides, damage)
def test_both_ways_of_listing_agree_and_any_splats_blend_in_bounds(count, width, height, changes):
    splats = Maker(torch.float32, seed=count).uniform(0, 1, count, 8, grad=False)
    splats = (
        splats * torch.tensor([90, 90, 9, 9, 9, 2, 5, 20]) - torch.tensor([20, 20, 0, 4, 0, 0, -1, 2])
    ).round()
    assert all(map(torch.equal, tiles.lists(splats, width, height), tiles.by_sorting(splats, width, height)))
    damaged([splats], changes)
    arguments = (
        splats.requires_grad_(),
        torch.rand(count, 3),
        *tiles.lists(splats, width, height),
        width,
        height,
    )
    light = probe.evaluate(blend.blend, arguments)[0][4]
    assert ((light >= 1e-4) & (light <= 1)).all()


@pytest.mark.parametrize(("offsets", "ids"), [([0, 1], [2]), ([0, 1], [-1]), ([0, 2], [0]), ([1, 0], [0])])
def test_lists_that_disagree_with_the_splats_are_refused(offsets, ids):
    with pytest.raises(IndexError, match="lists disagree"):
        blend.blend(torch.ones(2, 8), torch.ones(2, 3), torch.tensor(offsets), torch.tensor(ids).int(), 4, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"colors": torch.zeros(5, 3)}, "exactly one of colors and spherical harmonics"),
        ({"rotations": None}, "both scales and rotations, or covariances"),
        ({"covariances": torch.zeros(5, 6)}, "both scales and rotations, or covariances"),
        ({"means": torch.zeros(5, 2)}, r"means must be floating-point of shape \[N, 3\]"),
        ({"opacities": torch.zeros(4, 1)}, r"opacities .* \[5, 1\], got torch.float32\[4, 1\]"),
        ({"scales": torch.zeros(5, 2)}, r"scales .* \[5, 3\]"),
        ({"scales": torch.zeros(5, 3, device="meta")}, "scales is on meta"),
        ({"harmonics": torch.zeros(5, 3, 16)}, r"harmonics .* \[5, K, 3\]"),
        ({"harmonics": torch.zeros(5, 4, 3), "degree": 2}, "need 9 coefficients, got 4"),
        ({"degree": 4}, "must be 0 to 3"),
        ({"background": torch.zeros(4)}, "background"),
        ({"means2d": torch.zeros(5, 4, requires_grad=True)}, "means2d"),
        ({"camera": replace(camera_of(), view=torch.eye(3))}, "the camera's view"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        ops.rasterize_gaussians(**scene_of(5) | {"camera": camera_of()} | change)


@pytest.mark.parametrize(
    ("change", "message"), [({"width": 0}, "at least 1 x 1"), ({"tan_y": math.nan}, "tangents")]
)
def test_bad_cameras(change, message):
    with pytest.raises(ValueError, match=message):
        replace(camera_of(), **change)


def extension(**options):
    only(torch.nn.Identity(), rasterizer=True, **options)
    return importlib.import_module(NAME)


def rasterizer_of(module, camera, modifier=1.0, **later):
    lens = camera.height, camera.width, camera.tan_x, camera.tan_y
    rest = camera.view.T, camera.projection.T[None], 3, camera.position, False, False
    return module.GaussianRasterizer(
        module.GaussianRasterizationSettings(*lens, BACKGROUND, modifier, *rest, **later)
    )


def call(rasterizer, scene):
    names = {"means": "means3D", "means2d": "means2D", "harmonics": "shs", "colors": "colors_precomp"}
    names["covariances"] = "cov3D_precomp"
    return rasterizer(**{names.get(n, n): t[:, None] if n == "opacities" else t for n, t in scene.items()})


@pytest.mark.parametrize("later", [{}, {"antialiasing": False}, {"antialiasing": True}])
@pytest.mark.parametrize("form", [dict, precomputed])
def test_the_supplied_extension(form, later):
    def theirs(*tensors):
        named = dict(zip(scene, tensors, strict=True))
        if form is dict:
            named |= {"scales": named["scales"] * 2, "rotations": F.normalize(named["rotations"])}
            return call(rasterizer_of(module, camera, 0.5, **later), named)
        return call(rasterizer_of(module, camera, **later), named)

    def ours(*tensors):
        named = dict(zip(scene, tensors, strict=True))
        return ops.rasterize_gaussians(camera=camera, background=BACKGROUND, **named, **later)[
            : 2 + len(later)
        ]

    module, camera, scene = extension(), camera_of(), form(scene_of(30))
    leaves = [t.requires_grad_() for t in scene.values()]
    actual = probe.evaluate(theirs, leaves)
    assert actual[1].dtype == torch.int32 and ran("rasterizer")
    all_close(actual, probe.evaluate(ours, leaves))


def test_the_supplied_rasterizer_marks_pickles_and_refuses():
    module, scene = extension(), scene_of(3)
    rasterizer = pickle.loads(pickle.dumps(rasterizer_of(module, camera_of(view=torch.eye(4)))))
    assert rasterizer.markVisible(torch.tensor([[0, 0, 0.19], [99, 0, 0.21]])).tolist() == [False, True]
    with pytest.raises(ValueError, match="exactly one of colors"):
        call(rasterizer, scene | {"colors": torch.rand(3, 3)})
    with pytest.raises(ImportError):  # training scripts try this to tell the variants apart
        exec(f"from {NAME} import SparseGaussianAdam")


def test_a_scene_pruned_to_nothing_still_trains():
    scene = {name: t.requires_grad_() for name, t in scene_of(0).items()}
    image, radii = call(rasterizer_of(extension(), camera_of()), scene)
    image.sum().backward()
    assert torch.equal(image[:, 3, 4], BACKGROUND) and radii.shape == (0,)
    assert scene["harmonics"].grad.shape == (0, 16, 3) and scene["means2d"].grad.shape == (0, 3)


def test_the_guard_accepts_the_spheres_that_training_starts_from():
    scene = scene_of(3000) | {"scales": torch.full((3000, 3), 0.05), "opacities": torch.full((3000,), 0.1)}
    scene |= {"rotations": torch.eye(4)[0].repeat(3000, 1), "harmonics": torch.zeros(3000, 16, 3)}
    module = extension()
    for width in (400, 300):
        call(rasterizer_of(module, camera_of(width, 260)), scene)
    assert ran("rasterizer") and feature("rasterizer")["calls"] == 2


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("fork", ["none", "brighter", "more results"])
def test_an_installed_extension_is_replaced_only_where_it_agrees(fork, hidden):
    supplied = extension()
    hyperacc.undo()

    class GaussianRasterizer(supplied.GaussianRasterizer):
        def forward(self, features=None, **tensors):
            image, radii = super().forward(**tensors)
            image = image + (image - self.raster_settings.bg[:, None, None]) * (fork == "brighter")
            return (image, radii, image) if features or fork == "more results" else (image, radii)

    module = sys.modules[NAME] = types.ModuleType(NAME)
    module.GaussianRasterizer = GaussianRasterizer
    module.GaussianRasterizationSettings = supplied.GaussianRasterizationSettings
    rasterizer, scene = rasterizer_of(module, camera_of()), scene_of(30)
    expected = call(rasterizer, scene)
    extension(strict=False)
    call(rasterizer, scene | {"means": scene["means"] - 9 * hidden * VIEW[2, :3]})
    all_close(call(rasterizer, scene), expected)
    assert len(call(rasterizer, scene | {"features": True})) == 3
    assert feature("rasterizer")["calls"] == (2 if fork == "none" else 0)


def test_the_example_fits_a_photograph():
    script = ROOT / "examples/perception/fit_gaussians.py"
    printed = run(
        sys.executable, script, "--width=64", "--gaussians=400", "--steps=40", "--device=cpu"
    ).stdout
    first, last = map(float, re.findall(r"PSNR (\S+)", printed))
    assert last > first + 3 and "41 calls on the cpu backend" in printed
    photo, fit = np.split(np.asarray(Image.open("outputs/gaussians.png"), float), 2, axis=1)
    assert np.abs(photo - fit).mean() < 10 < photo.std()
