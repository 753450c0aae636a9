import dataclasses
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import picture, save, tiny
from tf_equivariant import UserError
from tf_equivariant.core.storage import read_json, write_json
from tf_equivariant.training.run import open_run


def test_a_run_that_began_with_masks_among_its_images_resumes_with_them(tmp_path):
    for number in range(8):
        save(f"set/{number}.png", picture(16, 16, number))
        save(f"set/{number}_mask.png", np.tri(16, k=number, dtype=np.uint8))
    config = tiny("aetv2", tmp_path, data="set")
    with open_run(config.replace(keep_masks=True)) as run:
        run.position = dataclasses.replace(run.position, step=1)
        run.save()
    # Release 0.1.0 stored no such setting.
    stored = read_json(Path("run/config.json"))
    del stored["settings"]["keep_masks"]
    write_json(Path("run/config.json"), stored)

    for _ in "as it was stored", "as it is stored again":
        with open_run(config) as resumed:
            assert resumed.resumed_from_step == 1
            assert resumed.record.data_fingerprint == run.record.data_fingerprint
    Path("set/0_mask.png").unlink()
    with pytest.raises(UserError, match="not those"), open_run(config):
        pass
