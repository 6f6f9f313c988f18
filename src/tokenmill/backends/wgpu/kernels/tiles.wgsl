// Gathers the slice's choices of each member of a stack into tiles, so that they share one reading
// of its weights. A choice is numbered row * own.choices + n, and is an expert's id or an adapter.
//
// Each choice gets TILE_WORDS words. The first of a tile has the member and then the tile's choices,
// padded with -1. Any other has the member -1.

fn member_of(choice: u32) -> i32 {
    if HAS_IDS {
        return i32(ids(choice / own.choices, choice % own.choices));
    }
    return of_token(ADAPTER, token_of(choice));
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= own.choices {
        return;
    }
    let row = first_row() + id.y;
    let mine = row * own.choices + id.x;
    let member = member_of(mine);
    var earlier = 0u;
    for (var choice = first_row() * own.choices; choice < mine; choice++) {
        earlier += u32(member_of(choice) == member);
    }
    var word = id.x * TILE_WORDS;
    let stop = word + TILE_WORDS;
    if earlier % (TILE_WORDS - 1) != 0 {
        set_out(row, word, -1);
        return;
    }
    set_out(row, word, member);
    word++;
    for (var choice = mine; choice < stop_row() * own.choices && word < stop; choice++) {
        if member_of(choice) == member {
            set_out(row, word, i32(choice));
            word++;
        }
    }
    for (; word < stop; word++) {
        set_out(row, word, -1);
    }
}
