// Fills the rows whose entries lie in this piece of a table. With `ids`, a row has several entries.

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = first_row() + id.y;
    var index = select(of_token(own.field, row), i32(ids(row, id.z)), HAS_IDS);
    if index < 0 {
        index = bitcast<i32>(own.stand_in);
    }
    let entry = index + bitcast<i32>(own.offset) - i32(own.first);
    let column = 4 * id.x;
    if index < 0 || entry < 0 || entry >= i32(own.outputs) || column >= own.columns {
        return;
    }
    var values = four_weights(u32(entry), column);
    for (var lane = 0u; lane < min(4, own.columns - column); lane++) {
        set_out(row, id.z * own.columns + input_column(0, column + lane), values[lane]);
    }
}
