// WGSL has no 64-bit integers. Here one is a vector of its low and its high word.

fn wide_product(a: u32, b: u32) -> vec2u {
    let low = (a & 0xffff) * (b & 0xffff);
    let middle = (a >> 16) * (b & 0xffff) + (low >> 16);
    let other = (a & 0xffff) * (b >> 16) + (middle & 0xffff);
    return vec2u(a * b, (a >> 16) * (b >> 16) + (middle >> 16) + (other >> 16));
}
