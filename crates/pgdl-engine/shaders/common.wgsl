// Included in every shader, after the constants and accessors that `src/backend/gpu` generates.
//
// A voxel position is a vec4u of x, y, z and batch index. For an input named `image`,
// `load_image(voxel, channel)` returns an ImageValue: IMAGE_LANES (1, 4 or 8) channels starting at
// `channel`. IMAGE_SIZE and IMAGE_CHANNELS give its shape. `store_output(voxel, channel, value)`
// applies the fused epilogue to an OutputValue and stores it; its constants start with OUTPUT_.
//
// A loop marked `// unroll` is unrolled before compilation, so that arrays stay in registers.

// Returns the linear index of a workgroup. A dispatch uses two axes, as one is limited to 65,535.
fn get_workgroup_index(workgroup_id: vec3u) -> u32 {
    return FIRST_WORKGROUP + workgroup_id.x + workgroup_id.y * WORKGROUP_COUNT_X;
}

// Converts a linear `index` to a position in a grid of `size`, x fastest. `w` is not wrapped.
fn unravel_index(index: u32, size: vec3u) -> vec4u {
    let row = index / size.x;
    let plane = row / size.y;
    return vec4u(index % size.x, row % size.y, plane % size.z, plane / size.z);
}

// Converts `voxel` to a linear index in a grid of `size`, x fastest.
fn ravel_index(voxel: vec4u, size: vec4u) -> u32 {
    return ((voxel.w * size.z + voxel.z) * size.y + voxel.y) * size.x + voxel.x;
}

// Negative coordinates wrap around to large values, so one comparison checks both bounds.
fn is_in_bounds(voxel: vec4u, size: vec4u) -> bool {
    return all(voxel < size);
}

// Clamps `voxel`, interpreted as signed, to a grid of `size`.
fn clamp_to_edge(voxel: vec4u, size: vec4u) -> vec4u {
    return vec4u(clamp(vec4i(voxel), vec4i(0), vec4i(size) - 1));
}
