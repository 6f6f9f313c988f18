"""Reading and changing GGUF files with the gguf package."""

import gguf
import numpy as np


def package_weights(path, names):
    """What the package makes of a Llama's tensors, with their rows back in the source's order."""
    reader = gguf.GGUFReader(path)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 64)
    head_size = reader.fields["llama.rope.dimension_count"].contents()
    weights = {}
    for name in names:
        tensor = stored[renamed.get_name(name, [".weight", ".bias"])]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if "q_proj" in name or "k_proj" in name:
            pairs = values.reshape(-1, head_size // 2, 2, *values.shape[1:])
            values = np.concatenate([pairs[:, :, 0], pairs[:, :, 1]], axis=1).reshape(values.shape)
        weights[name] = values
    return weights, {tensor.tensor_type.name for tensor in reader.tensors}


def rewrite(source, target, metadata=None, edit_tensors=None):
    """A value of None removes its key. Tensors are (data, type) by name."""
    reader = gguf.GGUFReader(source)
    values = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    values |= metadata or {}
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {
        tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors
    }
    if edit_tensors is not None:
        edit_tensors(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
