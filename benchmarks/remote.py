"""Conversions from a web server that delays each request, beside a plain parallel download of the same file.

The server is on loopback, so it shares this machine's cores. Each job is a whole process. Linux only.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import llama
import run

SERVER = Path(__file__).parents[1] / "tests" / "web_server.py"
DOWNLOAD = """
import http.client, os, sys, threading, urllib.parse
from concurrent.futures import ThreadPoolExecutor
url, size, out, own = urllib.parse.urlsplit(sys.argv[1]), int(sys.argv[2]), open(sys.argv[3], "wb"), threading.local()
def fetch(start):
    connection = vars(own).setdefault("connection", http.client.HTTPConnection(url.netloc))
    connection.request("GET", url.path, headers={"Range": f"bytes={start}-{start + (8 << 20) - 1}"})
    os.pwrite(out.fileno(), connection.getresponse().read(), start)
with ThreadPoolExecutor(16) as pool:
    list(pool.map(fetch, range(0, size, 8 << 20)))
"""
JOBS = {
    "safetensors to .pdparams": (".safetensors", ".pdparams"),
    ".pt to .pdparams": (".pt", ".pdparams"),
    ".pdparams to safetensors": (".pdparams", ".safetensors"),
}


def benchmark(data, scratch, url, options):
    print("| From a URL | Ours | Memory | Download | Times the download | From the disk |\n|---" + "|--:" * 5 + "|")
    for name, (suffix, output) in JOBS.items():
        path = data / f"model-bfloat16{suffix}"
        run.prepare([path], data, options)
        floor = [sys.executable, "-c", DOWNLOAD, f"{url}/{path.name}", path.stat().st_size, "OUT"]
        remote, local = ([*run.OURS, "convert", source, "OUT"] for source in (f"{url}/{path.name}", path))
        job = run.Job([path], floor, remote, local, output)
        ours, memory, from_disk, _, _, download, ratio = run.cells(**run.medians(name, job, scratch, options))
        print(f"| {name} | {ours} | {memory} | {download} | {ratio} | {from_disk} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22, help="22 make 2.2 GB")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--delay", default="0.05", help="in seconds")
    settings = parser.parse_args(namespace=types.SimpleNamespace(cold=False, without_peers=False, peer_runs=1))
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as outputs:
        Path(folder, "config.json").write_text(json.dumps(llama.config(settings.layers)))
        server = subprocess.Popen([sys.executable, SERVER, folder, settings.delay], stdout=subprocess.PIPE, text=True)
        try:
            benchmark(Path(folder), Path(outputs), server.stdout.readline().strip(), settings)
        finally:
            server.kill()
