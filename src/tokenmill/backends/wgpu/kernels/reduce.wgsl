// Every thread of a workgroup of 64 must call these, and gets the result.

// One for each thread, and then one for each eight of those.
var<workgroup> shares: array<f32, 72>;

fn of_eight(first: u32, takes_highest: bool) -> f32 {
    var total = shares[first];
    for (var n = 1u; n < 8; n++) {
        total = select(total + shares[first + n], max(total, shares[first + n]), takes_highest);
    }
    return total;
}

fn reduced(thread: u32, value: f32, takes_highest: bool) -> f32 {
    shares[thread] = value;
    workgroupBarrier();
    if thread < 8 {
        shares[64 + thread] = of_eight(8 * thread, takes_highest);
    }
    workgroupBarrier();
    return of_eight(64, takes_highest);
}

fn sum_of(thread: u32, value: f32) -> f32 {
    return reduced(thread, value, false);
}

fn highest_of(thread: u32, value: f32) -> f32 {
    return reduced(thread, value, true);
}
