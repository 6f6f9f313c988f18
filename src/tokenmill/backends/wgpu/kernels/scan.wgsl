// Runs a recurrent operation. The workgroups at a sequence's first row in the slice walk through all
// its rows there, so a token's arithmetic is the same however its sequence is cut.
//
// Each thread holds CELLS numbers of the state. Another source has `cell_index`, which gives each
// one's index in a page or NO_CELL, and `advance`, which updates them by a token and writes its result.

const NO_CELL = 0xffffffffu;

var<private> cells: array<f32, CELLS>;

struct Lane { group: u32, head: u32, thread: u32 }

fn load_cells(lane: Lane, page: i32) {
    for (var cell = 0u; cell < CELLS; cell++) {
        let index = cell_index(lane, cell);
        if page >= 0 && index != NO_CELL {
            cells[cell] = state(u32(page), index);
        }
    }
}

fn save_cells(lane: Lane, page: i32) {
    for (var cell = 0u; cell < CELLS; cell++) {
        let index = cell_index(lane, cell);
        if page >= 0 && index != NO_CELL {
            set_state(u32(page), index, cells[cell]);
        }
    }
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = first_row() + id.y;
    let starts_sequence = i32(first) == of_token(SEQUENCE_START, first);
    if id.y > 0 && !starts_sequence {
        return;
    }
    let lane = Lane(id.x, id.z, thread);
    load_cells(lane, table_entry(own.state_group, first, i32(starts_sequence)));
    let stop = min(stop_row(), u32(of_token(SEQUENCE_STOP, first)));
    for (var token = first; token < stop; token++) {
        advance(lane, token);
        for (var n = 0; n < extra_pages(own.state_group); n++) {
            save_cells(lane, extra_page(own.state_group, token, n));
        }
    }
    save_cells(lane, table_entry(own.state_group, first, 0));
}
