// Parallel-beam projection or, if IS_ADJOINT, its exact adjoint. The z index is the slice.
//
// A ray sums bilinear samples of the image at steps of one pixel. Detectors and steps therefore
// form a square lattice, rotated about the pixel WIDTH / 2. In projection, a thread integrates one
// ray. In back-projection, a thread gathers the 3x3 lattice points of each view that can contribute
// to one pixel.

const CENTER = f32(WIDTH / 2u);
const LATTICE_CENTER = vec2f(AXIS_POSITION, CENTER);

// Loads the input at the integer coordinates `pixel`, with zero padding.
fn load_pixel(pixel: vec2f, slice: u32) -> f32 {
    return load_padded_image(vec4u(vec2u(vec2i(pixel)), slice, 0u), 0u);
}

// Computes the line integral for detector `voxel.x` of view `voxel.y`.
fn project_ray(voxel: vec4u) -> f32 {
    let direction = load_view_direction(voxel.y);
    var sum = 0.0;
    for (var step = 0u; step < WIDTH; step++) {
        let point = rotate_point(vec2f(f32(voxel.x), f32(step)) - LATTICE_CENTER, direction) + CENTER;
        let corner = floor(point);
        let fraction = point - corner;
        let upper_row = mix(
            load_pixel(corner, voxel.z),
            load_pixel(corner + vec2f(1.0, 0.0), voxel.z),
            fraction.x,
        );
        let lower_row = mix(
            load_pixel(corner + vec2f(0.0, 1.0), voxel.z),
            load_pixel(corner + 1.0, voxel.z),
            fraction.x,
        );
        sum += mix(upper_row, lower_row, fraction.y);
    }
    return sum;
}

fn back_project_voxel(voxel: vec4u) -> f32 {
    var sum = 0.0;
    for (var view = 0u; view < DIRECTIONS_SIZE.x; view++) {
        let direction = load_view_direction(view);
        let position =
            rotate_point(vec2f(voxel.xy) - CENTER, vec2f(direction.x, -direction.y)) + LATTICE_CENTER;
        for (var neighbor = 0u; neighbor < 9u; neighbor++) { // unroll
            let point = round(position) + vec2f(f32(neighbor % 3u), f32(neighbor / 3u)) - 1.0;
            let weights = max(1.0 - abs(rotate_point(point - position, direction)), vec2f());
            let weight = select(0.0, weights.x * weights.y, point.y >= 0.0 && point.y < f32(WIDTH));
            sum += weight * load_pixel(vec2f(point.x, f32(view)), voxel.z);
        }
    }
    return sum;
}
