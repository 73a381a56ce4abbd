"""configs/imagenet.yaml, on small archives laid out as ImageNet's are."""

import numpy as np
from making import ROOT, column, noise, png, tar_bytes, write

import jaxenc

IDS = ["n01440764", "n01443537", "n01484850"]
FLAGS = (f"--config={ROOT}/configs/imagenet.yaml", "--model=pixels", "--resolution=16")


def test_the_training_and_validation_archives_get_the_same_labels(cli):
    inner = {f"{IDS[n]}.tar": tar_bytes({f"{IDS[n]}_7.JPEG": png(n)}) for n in (2, 0, 1)}
    write({"ILSVRC2012_img_train.tar": tar_bytes(inner)})
    cli("encode", *FLAGS)
    train = jaxenc.open_dataset("latents/imagenet")
    assert (column(train, "label"), len(train.manifest["shards"])) == ([2, 0, 1], 3)
    np.testing.assert_array_equal(train[0]["image_codes"], [noise(2), noise(2)[:, ::-1]])

    names = ["ILSVRC2012_val_00000001", "ILSVRC2012_val_00000002"]
    rows = f"ImageId,PredictionString\n{names[1]},{IDS[0]} 1 2 3 4 \n{names[0]},{IDS[2]} 1 2 3 4 \n"
    write({"val.tar": tar_bytes({f"{name}.JPEG": png(0) for name in names}), "LOC_val_solution.csv": rows})
    write({"LOC_synset_mapping.txt": "".join(f"{name} a fish, of a kind\n" for name in IDS)})
    labels = ("--join=LOC_val_solution.csv", "--classes=LOC_synset_mapping.txt", "--shard_size=1")
    cli("encode", *FLAGS, "--input=val.tar", "--output=val", *labels)
    validation = jaxenc.open_dataset("val")
    assert column(validation, "label") == [2, 0]
    assert validation.manifest["classes"] == train.manifest["classes"] == IDS
