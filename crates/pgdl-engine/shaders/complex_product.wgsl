// Multiplies the complex `image` by `factors` or, if IS_CONJUGATE, by their conjugates.

fn compute_output(voxel: vec4u, channel: u32) -> f32 {
    let cross_sign = select(1.0, -1.0, (channel == 0u) != IS_CONJUGATE);
    return load_image(voxel, channel) * load_factors(voxel, 0u)
        + cross_sign * load_image(voxel, 1u - channel) * load_factors(voxel, 1u);
}
