// Every thread of a workgroup of 64 must call these, and gets the result.

var<workgroup> shares: array<f32, 64>;

fn reduced(thread: u32, value: f32, takes_highest: bool) -> f32 {
    workgroupBarrier();
    shares[thread] = value;
    for (var half = 32u; half > 0; half /= 2) {
        workgroupBarrier();
        if thread < half {
            let other = shares[thread + half];
            shares[thread] = select(shares[thread] + other, max(shares[thread], other), takes_highest);
        }
    }
    workgroupBarrier();
    return shares[0];
}

fn sum_of(thread: u32, value: f32) -> f32 {
    return reduced(thread, value, false);
}

fn highest_of(thread: u32, value: f32) -> f32 {
    return reduced(thread, value, true);
}
