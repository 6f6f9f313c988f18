// Copies the last `own.count` columns of each part of x to the end of that part of `out`.

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < own.count {
        let row = first_row() + id.y;
        let back = own.count - id.x;
        set_out(row, (id.z + 1) * own.out_step - back, x(row, (id.z + 1) * own.x_step - back));
    }
}
