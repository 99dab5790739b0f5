//! Assembles a shader from WGSL files and generated constants and bindings.

use std::collections::HashMap;

use super::unroll::unroll_loops;
use crate::graph::Shape;

/// The buffer index that refers to a step's private scratch buffer.
pub const SCRATCH_BUFFER_INDEX: usize = usize::MAX;
pub const MAX_WORKGROUPS_PER_DIMENSION: usize = 65_535;

/// Expands to the contents of `shaders/$name.wgsl`.
macro_rules! include_shader {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $name, ".wgsl"))
    };
}
pub(super) use include_shader;

/// A buffer that a shader binds as an array.
#[derive(Clone, Debug, PartialEq)]
pub struct StorageBinding {
    pub buffer_index: usize,
    pub size_in_bytes: usize,
    pub is_writable: bool,
    /// The WGSL type of the array elements.
    pub element_type: &'static str,
}

/// The description of one dispatch, independent of any device.
#[derive(Clone, Debug)]
pub struct KernelLaunch {
    pub label: String,
    pub source: String,
    pub bindings: Vec<StorageBinding>,
    pub workgroup_counts: [u32; 2],
    pub flop_count: f64,
}

/// Accumulates the generated declarations that precede a kernel's WGSL files.
#[derive(Clone, Default)]
pub struct ShaderBuilder {
    /// The index of the first workgroup, if a step is split into several launches.
    pub(super) first_workgroup: usize,
    pub(super) uses_half: bool,
    pub(super) uses_poisson: bool,
    /// See [`unroll_loops`].
    pub(super) minimizes_unrolling: bool,
    declarations: String,
    bindings: Vec<StorageBinding>,
    constants: HashMap<String, usize>,
}

impl ShaderBuilder {
    pub fn append_line(&mut self, line: impl AsRef<str>) -> &mut Self {
        self.declarations.extend([line.as_ref(), "\n"]);
        self
    }

    /// Declares `u32` constants, which can also be the bounds of unrolled loops.
    pub fn declare_constants<'a>(
        &mut self,
        constants: impl IntoIterator<Item = (&'a str, usize)>,
    ) -> &mut Self {
        for (name, value) in constants {
            self.constants.insert(name.to_owned(), value);
            self.append_line(format!("const {name} = {value}u;"));
        }
        self
    }

    /// Enables cooperative matrices of `tile_size` rows and columns, and declares their type
    /// aliases. Must be called before any other declaration.
    pub fn enable_cooperative_matrices(&mut self, tile_size: usize) -> &mut Self {
        self.append_line("enable f16;\nenable wgpu_cooperative_matrix;")
            .declare_constants([("TILE_SIZE", tile_size)]);
        let aliases = [("MatrixA", "f16, A"), ("MatrixB", "f16, B"), ("Accumulator", "f32, C")];
        for (name, type_arguments) in aliases {
            self.append_line(format!(
                "alias {name} = coop_mat{tile_size}x{tile_size}<{type_arguments}>;"
            ));
        }
        self
    }

    pub fn declare_flag(&mut self, name: &str, value: bool) -> &mut Self {
        self.append_line(format!("const {name} = {value};"))
    }

    pub fn declare_vector(&mut self, name: &str, [x, y, z]: [usize; 3]) -> &mut Self {
        self.append_line(format!("const {name} = vec3u({x}, {y}, {z});"))
    }

    /// Returns the name of the variable for `binding`, and declares it on first use.
    pub fn get_or_declare_binding(&mut self, binding: StorageBinding) -> String {
        let existing_index = self.bindings.iter().position(|existing| *existing == binding);
        let name = format!("tensor{}", existing_index.unwrap_or(self.bindings.len()));
        if existing_index.is_none() {
            self.declare_binding(&name, binding);
        }
        name
    }

    /// Declares the storage variable `name` for `binding`.
    pub fn declare_binding(&mut self, name: &str, binding: StorageBinding) -> &mut Self {
        let access_mode = if binding.is_writable { "read_write" } else { "read" };
        let (index, element_type) = (self.bindings.len(), binding.element_type);
        self.bindings.push(binding);
        self.append_line(format!(
            "@group(0) @binding({index}) var<storage, {access_mode}> {name}: array<{element_type}>;"
        ))
    }

    /// Appends the common code and `kernel_sources` to the declarations. The launch has at least
    /// `workgroup_count` workgroups of `workgroup_size` threads.
    pub fn build_launch(
        &mut self,
        label: String,
        kernel_sources: &[&str],
        workgroup_size: usize,
        workgroup_count: usize,
    ) -> KernelLaunch {
        let count_y = workgroup_count.div_ceil(MAX_WORKGROUPS_PER_DIMENSION);
        let count_x = workgroup_count.div_ceil(count_y);
        self.declare_constants([
            ("WORKGROUP_SIZE", workgroup_size),
            ("WORKGROUP_COUNT_X", count_x),
            ("FIRST_WORKGROUP", self.first_workgroup),
        ])
        .append_line(include_shader!("common"));
        if self.uses_half {
            self.append_line(include_shader!("half"));
        }
        if self.uses_poisson {
            self.append_line(include_shader!("poisson"));
        }
        let constants =
            self.constants.iter().map(|(name, &value)| (name.as_str(), value)).collect();
        let kernel_source =
            unroll_loops(&kernel_sources.concat(), &constants, self.minimizes_unrolling);
        KernelLaunch {
            label,
            source: self.declarations.clone() + &kernel_source,
            bindings: self.bindings.clone(),
            workgroup_counts: [count_x as u32, count_y as u32],
            flop_count: 0.0,
        }
    }
}

/// Formats the width, height, depth and batch size of `shape` as a WGSL `vec4u`.
pub fn format_shape(shape: Shape) -> String {
    let [_, width, height, depth, batch_size] = shape.extents();
    format!("vec4u({width}, {height}, {depth}, {batch_size})")
}
