// Fills the rows whose entries lie in this piece of the table.

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let index = of_row(own.field, id.y);
    let entry = index + i32(own.offset) - i32(own.first);
    let column = 4 * id.x;
    if index < 0 || entry < 0 || entry >= i32(own.outputs) || column >= own.columns {
        return;
    }
    var values = four_weights(u32(entry), column);
    for (var lane = 0u; lane < min(4, own.columns - column); lane++) {
        out[id.y * own.out_stride + column + lane] = values[lane];
    }
}
