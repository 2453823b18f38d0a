"""Read and rewrite the metadata of a GGUF file, leaving its tensors as they are. No torch."""

from pathlib import Path

from gguf import GGUFReader, GGUFValue, GGUFValueType, GGUFWriter

Metadata = dict[str, GGUFValue]


def encoded(value: int | str | list[bool]) -> GGUFValue:
    if isinstance(value, list):
        return GGUFValue(value, GGUFValueType.ARRAY, GGUFValueType.BOOL)
    return GGUFValue(value, GGUFValueType.STRING if isinstance(value, str) else GGUFValueType.UINT32)


def metadata_of(file: GGUFReader) -> Metadata:
    fields = (field for name, field in file.fields.items() if not name.startswith("GGUF."))  # the header's
    return {field.name: GGUFValue(field.contents(), *field.types[:2]) for field in fields}


def rewrite(file: GGUFReader, output: Path, metadata: Metadata) -> None:
    writer = GGUFWriter(output, metadata["general.architecture"].value)
    writer.kv_data[0] = metadata
    for tensor in file.tensors:  # which are mapped, and not read
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
