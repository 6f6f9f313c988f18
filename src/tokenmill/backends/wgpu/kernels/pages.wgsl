// A page is [key or value, head, place, pair of half floats].

fn key_start(row: u32, head: u32, place: u32) -> u32 {
    let page = u32(table[u32(of_row(SEQUENCES, row)) + place / PAGE]);
    return ((page * 2 * KV_HEADS + head) * PAGE + place % PAGE) * HEAD_SIZE / 2;
}

fn key_to_value() -> u32 {
    return KV_HEADS * PAGE * HEAD_SIZE / 2;
}
