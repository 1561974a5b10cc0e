"""A real llama-server on loopback, with a tiny model of random weights."""

import json
import socket
import string
import subprocess
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np

from testbed.needs import need_program

WIDTH, INNER, HEADS = 128, 256, 4
PIECES = ["\N{LOWER ONE EIGHTH BLOCK}", *string.ascii_lowercase]  # The first stands for a space.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_model(file: Path) -> None:
    kinds = {"<unk>": gguf.TokenType.UNKNOWN} | dict.fromkeys(["<s>", "</s>"], gguf.TokenType.CONTROL)
    kinds |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(PIECES, gguf.TokenType.NORMAL)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(1024)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))

    shapes = {
        "token_embd": (len(kinds), WIDTH),
        "output": (len(kinds), WIDTH),
        "blk.0.ffn_down": (WIDTH, INNER),
    }
    shapes |= {f"blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
    shapes |= {f"blk.0.ffn_{part}": (INNER, WIDTH) for part in ("gate", "up")}
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (WIDTH,))
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.02, shape).astype(np.float32) for name, shape in shapes.items()}
    weights["output"][: -len(PIECES)] = 0  # A lone byte must never win, since the reply has to be UTF-8.
    for name, tensor in weights.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def busy_llama_server(folder: Path, key: str) -> Iterator[tuple[subprocess.Popen, str]]:
    """Yields the process and the url of its page, while a client sends it a few requests a second."""
    program, model = need_program("llama-server"), folder / "model.gguf"
    write_model(model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--metrics", "--threads", "1", "--api-key", key]
    with (folder / "llama-server.log").open("wb") as log:
        process = subprocess.Popen([program, "--model", model, *options], stdout=log, stderr=log)
    stop = threading.Event()
    client = threading.Thread(target=_keep_asking, args=[f"http://127.0.0.1:{port}/completion", key, stop])
    client.start()
    try:
        yield process, f"http://127.0.0.1:{port}/metrics"
    finally:
        stop.set()
        process.kill()
        process.wait()
        client.join()


def _keep_asking(url: str, key: str, stop: threading.Event) -> None:
    body = json.dumps({"prompt": "a", "n_predict": 20, "ignore_eos": True, "temperature": 0}).encode()
    request = urllib.request.Request(url, body, {"Authorization": f"Bearer {key}"})
    while not stop.wait(0.2):
        with suppress(OSError), _DIRECT.open(request) as response:  # It refuses until the model is loaded.
            response.read()
