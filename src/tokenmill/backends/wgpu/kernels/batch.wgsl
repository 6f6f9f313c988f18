// Part of every shader. builder.py declares the constants, the numbers `own` and the operands
// ahead of it, and batch_words.py describes the batch.

@group(1) @binding(0) var<storage, read> batch: array<i32>;

// The slice of rows that this dispatch computes. They are tokens or output rows.
fn first_row() -> u32 {
    return u32(batch[own.row_set]);
}

fn stop_row() -> u32 {
    return u32(batch[own.row_set + 1]);
}

fn output_token(output: u32) -> u32 {
    return u32(batch[u32(batch[OUTPUTS_AT]) + output]);
}

fn token_of(row: u32) -> u32 {
    if own.row_set == 0 {
        return row;
    }
    return output_token(row);
}

fn of_token(field: u32, token: u32) -> i32 {
    return batch[u32(batch[TOKENS_AT]) + token * TOKEN_FIELDS + field];
}

// Entry n in the block table of the token's sequence.
fn table_entry(state_group: u32, token: u32, n: i32) -> i32 {
    let at = GROUPS_AT + 4 * state_group;
    return batch[batch[at] + of_token(SEQUENCE, token) * batch[at + 1] + n];
}

fn extra_pages(state_group: u32) -> i32 {
    return batch[GROUPS_AT + 4 * state_group + 3];
}

// A further page that gets what the token leaves behind, or -1.
fn extra_page(state_group: u32, token: u32, n: i32) -> i32 {
    return batch[batch[GROUPS_AT + 4 * state_group + 2] + i32(token) * extra_pages(state_group) + n];
}
