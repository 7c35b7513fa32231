"""The `workbench` command."""

import argparse
import sys
from collections.abc import Sequence

from workbench import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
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
