// The common part of the projectors, which define `project_ray` and `back_project_voxel`. The input
// `directions` holds the cosine and sine of each view's angle. A slice has WIDTH pixels per side.

fn load_view_direction(view: u32) -> vec2f {
    return vec2f(
        load_directions(vec4u(view, 0u, 0u, 0u), 0u),
        load_directions(vec4u(view, 0u, 0u, 0u), 1u),
    );
}

// Rotates `point` by minus the angle whose cosine and sine are `direction`.
fn rotate_point(point: vec2f, direction: vec2f) -> vec2f {
    return vec2f(
        direction.x * point.x + direction.y * point.y,
        direction.x * point.y - direction.y * point.x,
    );
}

fn compute_output(voxel: vec4u, channel: u32) -> f32 {
    if IS_ADJOINT {
        return back_project_voxel(voxel);
    }
    return project_ray(voxel);
}
