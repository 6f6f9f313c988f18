// A thread makes one value, with the `result` of another source.

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < own.width {
        let row = first_row() + id.y;
        set_out(row, id.x, result(row, id.x));
    }
}
