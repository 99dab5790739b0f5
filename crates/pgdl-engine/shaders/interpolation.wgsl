// Interpolates a grid at scattered points or, if IS_ADJOINT, spreads the points onto the grid.
// `Graph::interpolate` describes `points` and `cells`.

const TAP_COUNT = POINTS_CHANNELS / 3u - 1u;

fn load_weight(point: vec4u, axis: u32, tap: u32) -> f32 {
    return load_points(point, 3u + axis * TAP_COUNT + tap);
}

fn interpolate_point(voxel: vec4u, channel: u32) -> f32 {
    let point = vec4u(voxel.xyz, 0u);
    let origin = vec3u(vec3f(load_points(point, 0u), load_points(point, 1u), load_points(point, 2u)));
    let counts = min(vec3u(TAP_COUNT), IMAGE_SIZE.xyz - origin);
    var sum = 0.0;
    for (var index = 0u; index < counts.x * counts.y * counts.z; index++) {
        let tap = unravel_index(index, counts).xyz;
        let weight = load_weight(point, 0u, tap.x) * load_weight(point, 1u, tap.y) * load_weight(point, 2u, tap.z);
        sum += weight * load_image(vec4u(origin + tap, voxel.w), channel);
    }
    return sum;
}

fn spread_points(voxel: vec4u, channel: u32) -> f32 {
    let counts = min(vec3u(TAP_COUNT), voxel.xyz + 1u);
    var sum = 0.0;
    for (var index = 0u; index < counts.y * counts.z; index++) {
        let tap = vec2u(index % counts.y, index / counts.y);
        let end_cell = ravel_index(vec4u(voxel.x, voxel.yz - tap, 0u), OUTPUT_SIZE) + 1u;
        let start = u32(load_cells(vec4u(end_cell - counts.x, 0u, 0u, 0u), 0u));
        let end = u32(load_cells(vec4u(end_cell, 0u, 0u, 0u), 0u));
        for (var point_index = start; point_index < end; point_index++) {
            let point = unravel_index(point_index, POINTS_SIZE.xyz);
            let x_tap = voxel.x - u32(load_points(point, 0u));
            let weight = load_weight(point, 0u, x_tap) * load_weight(point, 1u, tap.x) * load_weight(point, 2u, tap.y);
            sum += weight * load_image(vec4u(point.xyz, voxel.w), channel);
        }
    }
    return sum;
}

fn compute_output(voxel: vec4u, channel: u32) -> f32 {
    if IS_ADJOINT {
        return spread_points(voxel, channel);
    }
    return interpolate_point(voxel, channel);
}
