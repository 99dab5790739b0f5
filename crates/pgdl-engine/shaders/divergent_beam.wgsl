// Distance-driven fan-beam or cone-beam projection or, if IS_ADJOINT, its exact adjoint (De Man and
// Basu 2004). The detector is scaled to the plane of the rotation axis.
//
// The major axis of a view is x or y, whichever is nearer to its central ray, and a slab is one layer
// of voxels across it. The edges of a detector pixel are projected onto each slab. A voxel's weight
// is the fraction of that rectangle that it covers, times the ray's length within the slab. Without
// IS_CONE, a detector row sees only its own slice.

const CENTER = f32(WIDTH / 2u);
const DEPTH = OUTPUT_SIZE.z;
const HALF_DEPTH = 0.5 * f32(DEPTH);

struct Footprint {
    // The extent along the minor axis, where voxel j spans j to j + 1.
    bounds: vec2f,
    // The distance from the source, relative to that of the rotation axis.
    depth_ratio: f32,
    // The weight per unit of overlap, for a ray vector of length 1.
    density: f32,
}

// Swaps x and y if y is the major axis. The function is its own inverse.
fn to_major_minor(point: vec2f, direction: vec2f) -> vec2f {
    return select(point, point.yx, abs(direction.x) >= abs(direction.y));
}

// Returns the vector from the source to the detector position `offset`.
fn compute_ray_vector(offset: f32, direction: vec2f) -> vec2f {
    return to_major_minor(rotate_point(vec2f(offset, SOURCE_DISTANCE), direction), direction);
}

fn compute_footprint(offset: f32, slab: f32, direction: vec2f) -> Footprint {
    let source = -compute_ray_vector(0.0, direction);
    let slab_distance = slab - CENTER - source.x;
    let first = compute_ray_vector(offset - 0.5, direction);
    let second = compute_ray_vector(offset + 0.5, direction);
    let edges = source.y + slab_distance * vec2f(first.y / first.x, second.y / second.x) + CENTER + 0.5;
    let major = compute_ray_vector(offset, direction).x;
    let depth_ratio = slab_distance / major;
    let divisor = abs((edges.x - edges.y) * major) * select(1.0, depth_ratio, IS_MAGNIFICATION_WEIGHTED);
    return Footprint(vec2f(min(edges.x, edges.y), max(edges.x, edges.y)), depth_ratio, 1.0 / divisor);
}

// Returns the extent of detector `row` along z.
fn compute_row_bounds(row: u32, depth_ratio: f32) -> vec2f {
    return (f32(row) + vec2f(0.0, 1.0) - HALF_DEPTH) * select(1.0, depth_ratio, IS_CONE) + HALF_DEPTH;
}

fn compute_overlap(bounds: vec2f, index: u32) -> f32 {
    return max(min(bounds.y, f32(index) + 1.0) - max(bounds.x, f32(index)), 0.0);
}

// Returns the half-open range of the indices below `count` that `bounds` overlaps.
fn get_index_range(bounds: vec2f, count: u32) -> vec2u {
    return vec2u(clamp(vec2f(floor(bounds.x), ceil(bounds.y)), vec2f(), vec2f(f32(count))));
}

fn compute_ray_length(offset: f32, row: u32) -> f32 {
    return length(vec3f(offset, SOURCE_DISTANCE, select(0.0, f32(row) + 0.5 - HALF_DEPTH, IS_CONE)));
}

fn project_ray(voxel: vec4u) -> f32 {
    let direction = load_view_direction(voxel.y);
    let offset = f32(voxel.x) - AXIS_POSITION;
    var sum = 0.0;
    for (var slab = 0u; slab < WIDTH; slab++) {
        let footprint = compute_footprint(offset, f32(slab), direction);
        let row_bounds = compute_row_bounds(voxel.z, footprint.depth_ratio);
        let minors = get_index_range(footprint.bounds, WIDTH);
        let slices = get_index_range(row_bounds, DEPTH);
        for (var minor = minors.x; minor < minors.y; minor++) {
            let pixel = vec2u(to_major_minor(vec2f(f32(slab), f32(minor)), direction));
            let weight = footprint.density * compute_overlap(footprint.bounds, minor) / (row_bounds.y - row_bounds.x);
            for (var z = slices.x; z < slices.y; z++) {
                sum += weight * compute_overlap(row_bounds, z) * load_image(vec4u(pixel, z, 0u), 0u);
            }
        }
    }
    return sum * compute_ray_length(offset, voxel.z);
}

// Returns the detector coordinate of `point`, where detector i spans i to i + 1.
fn project_point(point: vec2f, direction: vec2f) -> f32 {
    let rotated = rotate_point(to_major_minor(point - CENTER, direction), vec2f(direction.x, -direction.y));
    return SOURCE_DISTANCE * rotated.x / (SOURCE_DISTANCE + rotated.y) + AXIS_POSITION + 0.5;
}

fn back_project_voxel(voxel: vec4u) -> f32 {
    var sum = 0.0;
    for (var view = 0u; view < DIRECTIONS_SIZE.x; view++) {
        let direction = load_view_direction(view);
        let point = to_major_minor(vec2f(voxel.xy), direction);
        let first = project_point(point - vec2f(0.0, 0.5), direction);
        let second = project_point(point + vec2f(0.0, 0.5), direction);
        let detectors = get_index_range(vec2f(min(first, second), max(first, second)), IMAGE_SIZE.x);
        for (var detector = detectors.x; detector < detectors.y; detector++) {
            let offset = f32(detector) - AXIS_POSITION;
            let footprint = compute_footprint(offset, point.x, direction);
            let row_height = select(1.0, footprint.depth_ratio, IS_CONE);
            let weight = footprint.density * compute_overlap(footprint.bounds, u32(point.y)) / row_height;
            let rows = get_index_range((f32(voxel.z) + vec2f(0.0, 1.0) - HALF_DEPTH) / row_height + HALF_DEPTH, DEPTH);
            for (var row = rows.x; row < rows.y; row++) {
                let overlap = compute_overlap(compute_row_bounds(row, footprint.depth_ratio), voxel.z);
                sum += weight * overlap * compute_ray_length(offset, row) * load_image(vec4u(detector, view, row, 0u), 0u);
            }
        }
    }
    return sum;
}
