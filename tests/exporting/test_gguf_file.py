import struct

from surgery.exporting.gguf_file import encoded, read_metadata, rewrite


def test_metadata_is_changed_and_the_tensors_stay_aligned(tmp_path):
    def text(value):
        return struct.pack("<Q", len(value)) + value

    words = struct.pack("<IIQ", 9, 8, 2) + text(b"a") + text(b"bc")
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, 2) + text(b"words") + words + text(b"size") + encoded(7)
    info = text(b"weight") + struct.pack("<IQQIQ", 2, 4, 2, 0, 0)
    tensor = bytes(range(32))
    (old := tmp_path / "old").write_bytes(header + info + bytes(-len(header + info) % 32) + tensor)
    assert read_metadata(old) == {"words": words, "size": encoded(7)}

    changed = {"words": words, "pattern": encoded([True, False]), "name": encoded("é")}
    rewrite(old, new := tmp_path / "new", changed)
    assert read_metadata(new) == changed
    assert new.read_bytes()[:-32].rstrip(b"\0").endswith(info.rstrip(b"\0"))
    assert new.read_bytes()[-32:] == tensor and new.stat().st_size % 32 == 0
