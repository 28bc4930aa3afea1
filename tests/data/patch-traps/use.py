"""Uses that work before any patch. Each prints a line that would show the harm."""

import numpy as np
import torch
from traps import snare, twig


def show(value):
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().double()
        return f"{data.sum().item():.4f} {value.dtype} {value.device.type} {tuple(value.shape)}"
    return value


def t(name, f):
    torch.manual_seed(0)
    try:
        print(name, "->", show(f()))
    except Exception as e:
        print(name, "-> RAISES", type(e).__name__, str(e)[:90])


def img(*shape):
    return torch.rand(shape or (2, 3, 4, 5))


def mps(*shape):
    return img(*shape).to("mps")


def taper():
    snare.taper(mps(1, 1, 2, 11), 0.0)
    return snare.taper(img(1, 1, 2, 11))


def clip():
    x = (img() * 4).contiguous(memory_format=torch.channels_last)
    snare.clip_(x, 1.0)
    return x.max()


def gamma():
    x = mps()
    torch.set_default_device("mps")
    try:
        return snare.gamma_curve(x, 256)
    finally:
        torch.set_default_device(None)


def session():
    with snare.RunningLevel() as layer:
        return layer(img())


def fade():
    level = torch.ones(1, 1, 1, 1)
    layer = snare.Fade(level).double()
    level.mul_(0.25)
    return layer(img().double())


def smooth():
    # Storage is reallocated, then a checkpoint is loaded.
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), snare.Smooth())
    state = {k: v.clone() for k, v in model.state_dict().items()}
    kernel = model[1].kernel
    model.to_empty(device="cpu").load_state_dict(state)
    return f"kernel kept: {model[1].kernel is kernel}"


def flips():
    x = mps(32, 1, 1, 2)
    return snare.random_flip(x)[..., 0]


t("add_grain", lambda: snare.add_grain(mps(), seed=7))
t("row_moment", lambda: snare.row_moment(torch.ones(1, 1, 1, 1024).half().to("mps")))
t("frame_times", lambda: snare.frame_times(mps(4, 1, 2, 2), start=1.7e9))
t("expose", lambda: snare.expose(mps(), torch.tensor(np.float64(1.5))))
t("subtract_black", lambda: snare.subtract_black(mps(), 0.25))
t("mask_rows", lambda: snare.mask_rows(mps(2, 1, 300, 2), torch.tensor([300, 120])))
t("taper", taper)
t("vignette", lambda: snare.vignette(img().tolist()))
t("mix_columns", lambda: snare.mix_columns((img() * 255).byte()))
t("peak/clip_", clip)
t("gamma_curve", gamma)
t("Saturate", lambda: snare.Saturate(90000.0).half()((img() * 1000).half()))
t("RunningLevel", session)
t("Contrast", lambda: sorted(snare.Contrast().get_config()))
t("Fade", fade)
t("Smooth", smooth)
t("column_profile", lambda: snare.column_profile(mps(), torch.zeros(100, 5)))
t("Develop", lambda: snare.Develop(0.8)(mps()))
t("checksum", lambda: snare.checksum(mps(1, 3, 512, 511), modulus=997))
t("random_flip", flips)


def clear_first():
    x = (img() + 1).contiguous(memory_format=torch.channels_last)
    twig.clear_first_(x)
    return x


t("clear_first_", clear_first)
t("as_bits", lambda: twig.as_bits(img(), 32))
t("half_blur", lambda: twig.half_blur((img() * 100).byte()))
t("Tint", lambda: twig.Tint(1.0)(img()))
t("Gain", lambda: twig.Gain().set_gain(3.0))
t("histogram_edges", lambda: twig.histogram_edges(mps(), 200))
t("Shift", lambda: twig.Shift().to("mps").curve().shape)
t("Offset", lambda: twig.Offset().to("mps").plot_table().shape)
