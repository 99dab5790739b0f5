//! The cases of the kernels that reconstruction uses, each with its adjoint.

use super::sample_normal;
use crate::Grid;
use crate::graph::{Fft, Graph, PointSource, ScanGeometry, Shape, Tensor};
use crate::testing::{GraphTestCase, build_shape};

/// Builds a linear map from tensors of `shape`, and its adjoint. `add_linear_map` also receives
/// inputs with `fixed_values`.
fn build_adjoint_pair(
    name: String,
    shape: Shape,
    fixed_values: Vec<(Shape, Vec<f32>)>,
    add_linear_map: impl Fn(&mut Graph, Tensor, &[Tensor]) -> Tensor,
) -> GraphTestCase {
    let mut tensors = Vec::new();
    let case = GraphTestCase::new(format!("{name} on {shape}"), |graph| {
        tensors.extend(fixed_values.iter().map(|&(shape, _)| graph.input(shape)));
        let input = graph.input(shape);
        let output = add_linear_map(graph, input, &tensors);
        let values = graph.input(output.shape());
        let add_map = |graph: &mut Graph, input| add_linear_map(graph, input, &tensors);
        vec![output, graph.apply_adjoint(values, shape, add_map)]
    });
    let fixed_inputs =
        tensors.into_iter().zip(fixed_values).map(|(tensor, (_, values))| (tensor, values));
    GraphTestCase { fixed_inputs: fixed_inputs.collect(), ..case }
}

/// `angles` are in degrees.
fn build_radon_case(
    [width, detector_count, depth]: [usize; 3],
    axis_position: f64,
    source: Option<PointSource>,
    angles: &[f32],
) -> GraphTestCase {
    let geometry = ScanGeometry { axis_position, source };
    let compute_direction = |angle: &f32| [angle.to_radians().cos(), angle.to_radians().sin()];
    let directions =
        (Shape::matrix(angles.len(), 2), angles.iter().flat_map(compute_direction).collect());
    let shape = build_shape(1, [width, width, depth], 1);
    build_adjoint_pair(format!("{geometry:?}"), shape, vec![directions], |graph, slices, fixed| {
        graph.project(slices, fixed[0], geometry, detector_count)
    })
}

fn build_fft_case(
    shape: Shape,
    fft: Fft,
    output_size: usize,
    channel_count: usize,
) -> GraphTestCase {
    build_adjoint_pair(format!("{fft:?}"), shape, Vec::new(), |graph, input, _| {
        graph.fft(input, fft, output_size, channel_count)
    })
}

fn build_complex_product_case() -> GraphTestCase {
    let shape = build_shape(3, [11, 5, 2], 2);
    let factors = (0..shape.element_count() as u32).map(|index| sample_normal([5, 0], index));
    let (name, image_shape) = ("complex product".into(), Shape { batch_size: 1, ..shape });
    build_adjoint_pair(
        name,
        image_shape,
        vec![(shape, factors.collect())],
        |graph, input, fixed| graph.multiply_complex(input, fixed[0]),
    )
}

/// Has 22 points with three taps per axis, some of which share a cell or overlap the border.
fn build_interpolation_case(grid: Grid) -> GraphTestCase {
    let cells: Vec<usize> = (0..22).map(|index| index * index * grid.voxel_count() / 445).collect();
    let build_point = |(index, &cell): (usize, &usize)| {
        let weights = (0..9).map(move |tap| sample_normal([index as u32, 0], tap));
        grid.unravel_index(cell).map(|coordinate| coordinate as f32).into_iter().chain(weights)
    };
    let points_shape = build_shape(1, [8, 3, 1], 12);
    let mut points: Vec<f32> = cells.iter().enumerate().flat_map(build_point).collect();
    points.resize(points_shape.element_count(), 0.0);
    let starts = (0..=grid.voxel_count()).map(|cell| cells.partition_point(|&c| c < cell) as f32);
    let tables =
        vec![(points_shape, points), (Shape::matrix(grid.voxel_count() + 1, 1), starts.collect())];
    build_adjoint_pair(
        "interpolation".into(),
        Shape::new(2, grid, 2),
        tables,
        |graph, input, fixed| graph.interpolate(input, fixed[0], fixed[1]),
    )
}

fn build_gather_case() -> GraphTestCase {
    let case = GraphTestCase::new("gather", |graph| {
        let [indices, image] =
            [Shape::matrix(11, 1), build_shape(1, [5, 4, 3], 2)].map(|shape| graph.input(shape));
        vec![graph.gather(image, indices, [2, 0, 1], build_shape(1, [4, 3, 2], 2))]
    });
    let indices = vec![1.0, -1.0, 2.0, 1.0, -1.0, 1.0, 4.0, -1.0, 0.0, 3.0, 0.0];
    GraphTestCase { fixed_inputs: vec![(case.graph.nodes[0].tensor, indices)], ..case }
}

pub fn build_operator_cases() -> Vec<GraphTestCase> {
    let angles = [-17.0, 0.0, 44.0, 90.0, 133.3, 200.0];
    let build_source = |is_cone, is_magnification_weighted| {
        Some(PointSource { distance: 12.0, is_cone, is_magnification_weighted })
    };
    let build_fft = |axis, length, is_inverse, origins| Fft { axis, length, is_inverse, origins };
    vec![
        build_radon_case([1, 1, 1], 0.0, None, &[30.0]),
        build_radon_case([6, 6, 1], 3.0, None, &[0.0, 45.0, 90.0, 200.0]),
        build_radon_case([67, 70, 1], 31.3, None, &[-17.0, 133.3]),
        build_radon_case([13, 9, 11], 4.6, None, &angles),
        build_radon_case([14, 15, 2], 7.2, build_source(false, true), &angles),
        build_radon_case([15, 12, 7], 5.5, build_source(true, false), &angles),
        build_fft_case(build_shape(2, [50, 53, 1], 1), build_fft(0, 60, false, [7, 0]), 31, 2),
        build_fft_case(build_shape(2, [53, 7, 2], 2), build_fft(1, 7, true, [3, 3]), 7, 2),
        build_fft_case(build_shape(1, [3, 2, 9], 2), build_fft(2, 12, false, [4, 8]), 17, 2),
        build_fft_case(build_shape(1, [1, 6, 1], 1), build_fft(1, 6, false, [0, 0]), 4, 1),
        build_complex_product_case(),
        build_interpolation_case(Grid::plane(9, 7)),
        build_interpolation_case(Grid::volume(5, 4, 6)),
        build_gather_case(),
    ]
}
