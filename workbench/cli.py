"""The `workbench` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    if unknown and options.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.for_jupyter = unknown
    try:
        return options.run(options)
    except (ValueError, TypeError, OSError, RuntimeError, ImportError, MemoryError) as error:
        _say(f"workbench {options.command}: {error}", error=True)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("workbench", description="Explore and run models on ONNX Runtime.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    lab = commands.add_parser(
        "lab", help="copy the course and open it; other options go to JupyterLab, as --name=value"
    )
    lab.set_defaults(run=_lab)
    lab.add_argument("folder", nargs="?", default="workbench-course", type=Path, help="no file there is overwritten")
    lab.add_argument("--port", type=int, help="by default, the first free one from 8888")
    commands.add_parser("download", help="fetch the course's models ahead of a class").set_defaults(run=_download)

    optimize = commands.add_parser("optimize", help="rewrite an ONNX model so that it does less work")
    optimize.set_defaults(run=_optimize)
    optimize.add_argument("source", help="an .onnx file, a folder or a Hugging Face name")
    optimize.add_argument("output", help="the .onnx file to write")
    optimize.add_argument("--target", default="onnx", help="onnx (the default), onnxruntime or functions")
    optimize.add_argument("--no-fuse", dest="fuse", action="store_false", help="only clean up")
    optimize.add_argument(
        "--keep", nargs="+", action="extend", default=[], metavar="NAME", help="nodes or values to keep"
    )
    optimize.add_argument(
        "--rules", nargs="+", metavar="FAMILY", help="unused noops constants linear activations kernels"
    )
    optimize.add_argument("--max-rewrites", type=int, metavar="N", help="stop after this many steps")
    optimize.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    optimize.add_argument("--precision", default="float32", help="float32 (the default), int8 or float16")
    optimize.add_argument("--inputs", metavar="FILE.npz", help="arrays by input name, to verify and calibrate with")
    optimize.add_argument("--no-verify", dest="verify", action="store_false", help="do not run the two models")
    optimize.add_argument("--rtol", type=float, help="relative tolerance; 1e-4 for float32 by default")
    optimize.add_argument("--atol", type=float, help="absolute tolerance; 1e-4 for float32 by default")
    optimize.add_argument("--diff", metavar="FILE", help="also draw the changes, as .svg or .html")
    return parser


def _say(text: object, error: bool = False) -> None:
    """Names from a model cannot steer the terminal, or fail in its encoding."""
    stream = sys.stderr if error else sys.stdout
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))
    encoding = stream.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding), file=stream)


def _lab(options: argparse.Namespace) -> int:
    from workbench.course import classroom

    if copied := classroom.copy_course(options.folder):
        _say(f"Copied {len(copied)} files to {options.folder}")
    port = [] if options.port is None else [f"--port={options.port}"]
    classroom.open_lab(options.folder, [*port, *options.for_jupyter])
    return 0


def _download(options: argparse.Namespace) -> int:
    from huggingface_hub.constants import HF_HUB_CACHE

    from workbench.course import classroom

    total = 0
    for name, size in classroom.download_models():
        _say(f"{size / 1e6:6,.0f} MB  {name}")
        total += size
    _say(f"{total / 1e6:6,.0f} MB  in {HF_HUB_CACHE}")
    _say("For a machine with no network, copy that folder to it, and set HF_HUB_CACHE to the copy.")
    return 0


def _optimize(options: argparse.Namespace) -> int:
    import workbench as wb
    from workbench.runtime.files import read_arrays

    feed = read_arrays(options.inputs) if options.inputs else None
    passed = {
        name: getattr(options, name)
        for name in ("target", "fuse", "keep", "rules", "max_rewrites", "device", "precision")
    }
    result = wb.optimize(options.source, **passed, calibration=feed if options.precision == "int8" else None)
    _say(result.report())
    if options.verify:
        verification = result.verify(feed, options.rtol, options.atol)
        if verification.status == "mismatch":
            _say(f"{verification!r}\nNothing was written.", error=True)
            return 1
        _say(verification)
    if options.diff:
        wb.diff(result.original.load(), result).save(options.diff)
    result.save(options.output)
    _say(f"Wrote {options.output}")
    return 0
