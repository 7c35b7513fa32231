"""The optimizer beside onnxsim, onnxslim, onnxscript and ONNX Runtime's offline optimizer."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from harness import PEERS, WORK, call, compare, run, table, timed

PYTHON_PEERS = ["onnxsim", "onnxslim", "onnxscript"]
CONTENDERS = ["workbench", *PYTHON_PEERS, "onnxruntime"]
EXPORTS = WORK / "exports"


def optimizer(contender):
    """A function from one file to another, with no verifying."""
    if contender.startswith("workbench"):
        from workbench import optimize

        return lambda source, output: optimize(source, "onnxruntime" if " " in contender else "onnx").save(output)
    if contender == "onnxsim":
        import onnxsim

        return lambda source, output: onnx.save(onnxsim.simplify(source)[0], output)
    if contender == "onnxslim":
        import onnxslim

        return lambda source, output: onnx.save(onnxslim.slim(source), output)
    if contender == "onnxscript":
        import onnx_ir
        import onnxscript.optimizer

        return lambda source, output: onnx_ir.save(onnxscript.optimizer.optimize(onnx_ir.load(source)), output)
    import onnxruntime as ort

    def offline(source, output):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = output
        ort.InferenceSession(source, options)

    return offline


def output_of(contender):
    return WORK / f"optimized by {contender}.onnx"


def file_to_file(contender, source, repeats):
    work, seconds = optimizer(contender), []
    for _ in range(repeats):
        output_of(contender).unlink(missing_ok=True)
        seconds.append(timed(lambda: work(source, str(output_of(contender)))))
    return {"seconds": min(seconds)}


def nodes(path):
    return sum(node.op_type != "Constant" for node in onnx.load(path).graph.node)


def latencies(paths, feed, rounds=15):
    """On the runtime's default settings and one core, in turns."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]) for path in paths]
    return np.median([[timed(lambda s=s: s.run(None, feed), 2) for s in sessions] for _ in range(rounds)], axis=0)


def exports():
    subprocess.run([PEERS, Path(__file__).with_name("export_models.py"), EXPORTS], check=True, capture_output=True)
    rows = []
    for path in sorted(EXPORTS.glob("*.onnx")):
        results = compare(file_to_file, CONTENDERS, str(path), 2)
        call(file_to_file, "workbench kernels", str(path), 1)
        ours, fastest = results["workbench"], min((results[name] for name in PYTHON_PEERS), key=lambda r: r["seconds"])
        tokens = np.ones((1, 64), np.int64)
        feed = {"input_ids": tokens, "attention_mask": tokens}
        feed = {"pixel_values": np.ones((1, 3, 224, 224), "f")} if "resnet" in path.name else feed
        before, *after = latencies([path, output_of("workbench"), output_of("workbench kernels")], feed)
        rows.append(
            [
                path.stem,
                f"{nodes(path)} → {nodes(output_of('workbench'))}",
                min(nodes(output_of(name)) for name in CONTENDERS[1:]),
                f"{ours['seconds']:.3f}",
                f"{fastest['seconds'] / ours['seconds']:.1f}",
                f"{results['onnxruntime']['seconds'] / ours['seconds']:.1f}",
                f"{ours['megabytes']:.0f} / {fastest['megabytes']:.0f}",
                ", ".join(f"{before / each:.2f}" for each in after),
            ]
        )
    header = ["", "nodes", "best peer's nodes", "s", "× fastest Python peer", "× runtime's", "peak MB / that peer's"]
    table("File to file", [*header, "inference × original: onnx, onnxruntime"], rows)


def stacks():
    from workbench.course.networks import Network, conv_stack, dense_stack

    net = Network([1, 32, 56, 56])
    expanded = net.conv(net.conv(net.conv(net.x, 32, 128, 1, pads=[0] * 4), 128, 128, 3, pads=[0] * 4), 128, 32, 1)
    models = {
        "4 Dense of 512": (dense_stack([512] * 5), (64, 512)),
        "Conv 1×1, 3×3, 1×1, expanded 4×": (net.finish(expanded), (1, 32, 56, 56)),
        "4 blocks of 3 parallel Conv": (conv_stack(4, 32, 56, (3, 3, 1)), (1, 32, 56, 56)),
    }
    rows = []
    for name, (model, shape) in models.items():
        onnx.save(model, WORK / "stack.onnx")
        for contender in CONTENDERS:
            call(file_to_file, contender, str(WORK / "stack.onnx"), 1)
        ours, *peers = latencies(map(output_of, CONTENDERS), {"x": np.ones(shape, "f")}, 50)
        rows.append([name, f"{ours * 1e3:.2f}", f"{min(peers) / ours:.1f}"])
    table("Inference after optimizing", ["", "ms", "× best peer's output"], rows)


def scaling():
    import workbench as wb
    from workbench.course.networks import Network

    rows = []
    for length in (2_000, 20_000, 200_000):
        net = Network([4])
        y = net.x
        for _ in range(length // 4):
            y = net.Sin(net.Add(net.Identity(net.Add(y, 0.5)), 0.25))
        chain = net.finish(y).SerializeToString()
        seconds = timed(lambda chain=chain: wb.optimize(chain))
        rows.append([f"{length:,}", f"{seconds:.2f}", f"{seconds / length * 1e6:.0f}"])
    table("A chain of nodes", ["nodes", "s", "µs a node"], rows)


def command_line():
    source, output = EXPORTS / "minilm-torchscript.onnx", WORK / "command.onnx"
    commands = {
        "workbench optimize --no-verify": [Path(sys.executable).with_name("workbench"), "optimize", "--no-verify"],
        "workbench optimize": [Path(sys.executable).with_name("workbench"), "optimize"],
        "onnxsim": [Path(PEERS).with_name("onnxsim")],
        "onnxslim": [Path(PEERS).with_name("onnxslim")],
    }

    def once(command):
        output.unlink(missing_ok=True)
        subprocess.run([*command, source, output], check=True, capture_output=True)

    rows = [[name, f"{timed(lambda command=command: once(command), 3):.2f}"] for name, command in commands.items()]
    table("MiniLM from the command line, start-up included", ["", "s"], rows)


if __name__ == "__main__":
    run(globals(), [exports, stacks, scaling, command_line])
