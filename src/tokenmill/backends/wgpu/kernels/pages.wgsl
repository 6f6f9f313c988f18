// A page is [key or value, head, place, pair of half floats].

fn key_in_page(page: i32, head: u32, place: u32) -> u32 {
    return ((u32(page) * 2 * KV_HEADS + head) * PAGE + place % PAGE) * HEAD_SIZE / 2;
}

fn key_start(row: u32, head: u32, place: u32) -> u32 {
    return key_in_page(table[u32(of_row(SEQUENCES, row)) + place / PAGE], head, place);
}

fn key_to_value() -> u32 {
    return KV_HEADS * PAGE * HEAD_SIZE / 2;
}
