// Reads the element of `image` whose coordinates `indices` lists, or 0 if one is negative. The list
// has one entry per output channel, column, row and plane. SOURCE_AXES permutes the spatial axes.

fn load_index(position: u32) -> f32 {
    return load_indices(vec4u(position, 0u, 0u, 0u), 0u);
}

fn compute_output(voxel: vec4u, channel: u32) -> f32 {
    let starts = OUTPUT_CHANNELS + vec3u(0u, OUTPUT_SIZE.x, OUTPUT_SIZE.x + OUTPUT_SIZE.y) + voxel.xyz;
    let source = vec4f(load_index(starts.x), load_index(starts.y), load_index(starts.z), load_index(channel));
    if any(source < vec4f()) {
        return 0.0;
    }
    var position = vec4u();
    position[SOURCE_AXES.x] = u32(source.x);
    position[SOURCE_AXES.y] = u32(source.y);
    position[SOURCE_AXES.z] = u32(source.z);
    return load_image(position, u32(source.w));
}
