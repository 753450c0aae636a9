"""Checks a running TF Serving against its export. Arguments: URL, export, a folder of PNGs."""

import base64
import sys
from pathlib import Path

import numpy as np
import requests

from tf_equivariant import load

url, export, folder = sys.argv[1:]
files = sorted(Path(folder).rglob("*.png"))[:3]
wanted = load(export).encode(files)
for endpoint in url, url.replace("http:", "grpc:").replace(":8501", ":8500"):
    np.testing.assert_allclose(load(endpoint).encode(files), wanted, atol=1e-4)

instances = [{"b64": base64.b64encode(file.read_bytes()).decode()} for file in files]
body = {"signature_name": "encode_bytes", "instances": instances}
answer = requests.post(f"{url}:predict", json=body, timeout=60).json()
np.testing.assert_allclose(answer["predictions"], wanted, atol=1e-4)
