import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter

from surgery.exporting.gguf_file import encoded, metadata_of, rewrite


def test_metadata_is_changed_and_the_tensors_stay_as_they_are(tmp_path):
    writer = GGUFWriter(old := tmp_path / "old", "llama")
    writer.add_array("words", ["a", "bc"])
    writer.add_uint32("size", 7)
    writer.add_float32("base", 0.1)
    writer.add_tensor("plain", np.arange(8, dtype=np.float32).reshape(2, 4))
    writer.add_tensor(
        "brain", np.arange(24, dtype=np.uint8).reshape(2, 12), raw_dtype=GGMLQuantizationType.BF16
    )
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    before = GGUFReader(old)
    changed = metadata_of(before) | {"pattern": encoded([True, False]), "name": encoded("é")}
    assert changed.pop("size") == encoded(7) and changed["words"].value == ["a", "bc"]

    rewrite(before, new := tmp_path / "new", changed)
    after = GGUFReader(new)
    assert metadata_of(after) == changed
    described = [
        [(t.name, t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in f.tensors]
        for f in (before, after)
    ]
    assert described[0] == described[1]
