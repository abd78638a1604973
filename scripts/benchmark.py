"""Times torch_logcost against the fastest peer, side by side in one run, and prints Markdown tables."""

import argparse
import importlib.metadata
import platform
import re
import warnings
from pathlib import Path

import torch
from benchmarks import accuracy, card, costs, fits, frames, heads, processes, robustness, selection, survey, timing

SECTIONS = {
    "accuracy": accuracy.ulps,
    "cost": costs.elementwise,
    "options": costs.options,
    "focal": costs.focal,
    "linear": costs.linear,
    "labels": heads.many_labels,
    "few": heads.few_labels,
    "compiled": heads.under_the_compiler,
    "small": costs.small_and_odd,
    "fit": fits.dense,
    "shapes": fits.shapes,
    "path": fits.path,
    "sparse": fits.sparse,
    "text": fits.text,
    "onehot": fits.one_hot,
    "probe": selection.many_labels,
    "lasso": selection.lasso,
    "cv": selection.cross_validation,
    "firth": selection.firth,
    "survey": survey.everything_else,
    "frame": frames.categories,
    "estimator": frames.estimator,
    "command": processes.command,
    "robust": robustness.other_processors,
    "start": processes.first_call,
    "ranks": processes.ranks,
    "card": card.targets,
}
HEADLINES = ["cost", "focal", "linear", "labels", "fit", "text", "probe", "cv"]
ON_A_GPU = ["card", "accuracy", "cost", "options", "focal", "linear", "labels", "few", "compiled", "small"]


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", info.read_text())) if info.exists() else {}
    # A virtual machine may give only the maker's name, which the two numbers narrow down.
    numbers = f"family {fields['cpu family']}, model {fields['model']}, " if "cpu family" in fields else ""
    return f"{fields.get('model name') or platform.processor()} ({numbers}{torch.backends.cpu.get_cpu_capability()})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="only the README's figures")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "error: torch sees no GPU\n")
    warnings.simplefilter("ignore")  # peers warn at the loose tolerances that are tried for them
    torch.set_num_threads(options.threads)
    device, timing.is_quick = torch.device(options.device), options.quick
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = [
        f"{name} {installed[name]}"
        for name in (
            "torch",
            "numba",
            "triton",
            "numpy",
            "scikit-learn",
            "glum",
            "pandas",
            "adelie",
            "skglm",
            "firthmodels",
            "statsmodels",
        )
        if name in installed
    ]
    print(f"{hardware(device)}, {options.threads} threads, Python {platform.python_version()}, {', '.join(versions)}")
    for name in options.sections or (
        ON_A_GPU if options.device == "cuda" else HEADLINES if options.quick else SECTIONS
    ):
        print(f"\n### {SECTIONS[name].__doc__}\n")
        torch.manual_seed(0)
        SECTIONS[name](device)


if __name__ == "__main__":
    main()
