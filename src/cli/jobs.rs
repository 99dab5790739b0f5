//! Maps input paths to output paths, and detects collisions between them.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf, absolute, is_separator};

use pgdl_core::ensure;

use super::error::{CliError, CliResult};
use super::read_args::ReadArgs;
use super::value_parsers::build_enum_parser;
use super::{GlobalArgs, create_directory};
use crate::io::{self, Dtype, Output, Overwrite, Series};

/// The output format for inputs whose format cannot be written as a single file.
const DEFAULT_OUTPUT_FORMAT: &str = "nii.gz";

/// The inputs and output of a command that supports batches.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct FileArgs {
    /// NIfTI, DICOM, TIFF, NPY or PNG files, or DICOM directories
    #[arg(required = true, value_name = "IN")]
    inputs: Vec<PathBuf>,
    /// Output file, whose extension sets the format, or output directory, ending in a slash
    #[arg(long, short, value_name = "OUT")]
    output: PathBuf,
    /// Format of the files in an output directory [default: the input's, or nii.gz for DICOM]
    #[arg(long, value_parser = ["nii", "nii.gz", "npy", "tif", "ome.tif", "png"])]
    format: Option<String>,
    /// Output data type
    #[arg(long, value_name = "TYPE", value_parser = build_enum_parser::<Dtype>())]
    pub dtype: Option<Dtype>,
}

/// One input image and its output.
pub struct BatchJob {
    pub input_path: PathBuf,
    /// The series to read, if `--series` has already been resolved for this input.
    pub series: Option<Series>,
    pub output_path: PathBuf,
}

/// The jobs of one command.
pub struct JobPlan {
    pub jobs: Vec<BatchJob>,
    /// Whether the output is a directory. Its file names are deterministic, so a rerun can skip
    /// finished jobs.
    pub is_batch: bool,
}

impl FileArgs {
    /// Creates one job per input image, and validates the output paths before processing starts.
    pub fn plan_jobs(&self, read_args: &ReadArgs, global: &GlobalArgs) -> CliResult<JobPlan> {
        let output = &self.output;
        let is_batch = output.is_dir() || output.to_string_lossy().ends_with(is_separator);
        let mut jobs = self.collect_jobs(read_args);
        if is_batch {
            self.assign_output_paths(&mut jobs)?;
            create_directory(output)?;
            // Check that the directory is writable.
            let file_name = jobs[0].output_path.file_name().unwrap_or_default();
            Output::new(output.join(file_name), Overwrite::Replace)?;
        } else {
            ensure!(
                jobs.len() <= 1,
                CliError::OutputDirectoryRequired { path: output.clone(), image_count: jobs.len() }
            );
            ensure!(
                self.format.is_none(),
                CliError::FormatRequiresDirectory { path: output.clone() }
            );
            io::validate_output_format(output)?;
        }
        let is_in_place = |job: &&BatchJob| {
            compute_path_key(&job.input_path) == compute_path_key(&job.output_path)
        };
        if !global.force
            && let Some(job) = jobs.iter().find(is_in_place)
        {
            return Err(CliError::InPlaceOutput { path: job.output_path.clone() });
        }
        validate_link_targets(
            jobs.iter().map(|job| &job.input_path),
            jobs.iter().map(|job| &job.output_path),
        )?;
        if !is_batch {
            global.create_output(output)?;
        }
        Ok(JobPlan { jobs, is_batch })
    }

    /// Creates one job per distinct input and selected series, with `--output` as its output path.
    fn collect_jobs(&self, read_args: &ReadArgs) -> Vec<BatchJob> {
        // A glob may match both files of a .hdr/.img pair.
        let mut seen_paths = HashSet::new();
        let distinct_inputs = self.inputs.iter().filter(|input| {
            seen_paths.insert(make_absolute_path(&io::resolve_image_files(input)[0]))
        });
        let create_jobs = |input: &PathBuf| {
            let create_job = |series| BatchJob {
                input_path: input.clone(),
                series,
                output_path: self.output.clone(),
            };
            match read_args.has_series_filter().then(|| read_args.select_series(input)) {
                Some(Ok(series_list)) => {
                    series_list.into_iter().map(Some).map(create_job).collect()
                }
                // The error recurs, and is reported, when the job opens its input.
                Some(Err(_)) | None => vec![create_job(None)],
            }
        };
        distinct_inputs.flat_map(create_jobs).collect()
    }

    /// Appends a file name to the output path of each of `jobs`.
    ///
    /// If names collide, inputs in the same directory keep their extensions, and inputs in
    /// different directories keep their paths relative to the common ancestor.
    fn assign_output_paths(&self, jobs: &mut [BatchJob]) -> CliResult<()> {
        let input_paths: Vec<PathBuf> =
            jobs.iter().map(|job| make_absolute_path(&job.input_path)).collect();
        // Two jobs have equal keys if they have the same input directory and output file name.
        let compute_sibling_key = |(job, path): (&BatchJob, &PathBuf)| {
            compute_path_key(&path.with_file_name(self.build_output_file_name(job, path, false)))
        };
        let sibling_keys: Vec<_> = jobs.iter().zip(&input_paths).map(compute_sibling_key).collect();
        let mut key_counts = HashMap::<_, usize>::new();
        sibling_keys.iter().for_each(|key| *key_counts.entry(key).or_default() += 1);
        let file_names: Vec<_> = (0..jobs.len())
            .map(|index| {
                let has_collision = key_counts[&sibling_keys[index]] > 1;
                self.build_output_file_name(&jobs[index], &input_paths[index], has_collision)
            })
            .collect();
        let distinct_names: HashSet<_> =
            file_names.iter().map(|name| name.to_string_lossy().to_lowercase()).collect();
        let contains_all_inputs =
            |directory: &&Path| input_paths.iter().all(|path| path.starts_with(directory));
        let common_ancestor =
            input_paths[0].ancestors().skip(1).find(contains_all_inputs).unwrap_or(Path::new(""));
        for ((job, path), file_name) in jobs.iter_mut().zip(&input_paths).zip(&file_names) {
            if distinct_names.len() < file_names.len() {
                let subdirectory = path.strip_prefix(common_ancestor).ok().and_then(Path::parent);
                let components = subdirectory.into_iter().flat_map(Path::components);
                job.output_path.extend(
                    components.filter(|component| matches!(component, Component::Normal(_))),
                );
            }
            job.output_path.push(file_name);
        }
        validate_batch_outputs(jobs)
    }

    /// Builds the output file name of `job` from its absolute `input_path`. With `has_collision`,
    /// the input's extension is kept in front of the new one, as in `a.npy.tif`.
    fn build_output_file_name(
        &self,
        job: &BatchJob,
        input_path: &Path,
        has_collision: bool,
    ) -> OsString {
        let input_name = input_path.file_name().unwrap_or("image".as_ref());
        let stem = io::get_image_stem(input_path)
            .filter(|_| !input_path.is_dir())
            .map_or(input_name, Path::as_os_str);
        let input_extension = String::from_utf8_lossy(&input_name.as_encoded_bytes()[stem.len()..]);
        let extension = match &self.format {
            None if stem != input_name && io::is_single_file_output(input_path) => {
                input_extension.to_string()
            }
            format => format!(".{}", format.as_deref().unwrap_or(DEFAULT_OUTPUT_FORMAT)),
        };
        let keeps_extension = has_collision && extension != input_extension;
        let mut output_name = if keeps_extension { input_name } else { stem }.to_owned();
        job.series.iter().for_each(|series| output_name.push(format!("-series{}", series.name())));
        output_name.push(extension);
        output_name
    }
}

/// Checks that no job's output is the output or the input of another of `jobs`.
fn validate_batch_outputs(jobs: &[BatchJob]) -> CliResult<()> {
    let mut inputs_by_output = HashMap::new();
    for BatchJob { input_path, output_path, .. } in jobs {
        if let Some(first_input) =
            inputs_by_output.insert(compute_path_key(output_path), input_path)
        {
            return Err(CliError::OutputNameCollision {
                path: output_path.clone(),
                first_input: first_input.clone(),
                second_input: input_path.clone(),
            });
        }
    }
    for BatchJob { input_path, .. } in jobs {
        let overwriting_input = inputs_by_output.get(&compute_path_key(input_path));
        ensure!(
            overwriting_input.is_none_or(|&other_input| other_input == input_path),
            CliError::BatchOutputOverwritesInput { path: input_path.clone() }
        );
    }
    Ok(())
}

/// Checks that none of `outputs` is the file that one of `inputs` links to.
fn validate_link_targets<'a>(
    inputs: impl Iterator<Item = &'a PathBuf>,
    mut outputs: impl Iterator<Item = &'a PathBuf>,
) -> CliResult<()> {
    let target_keys: HashSet<_> = inputs.filter_map(|path| compute_target_key(path)).collect();
    match outputs.find(|path| target_keys.contains(&compute_path_key(path))) {
        Some(path) => Err(CliError::OutputOverwritesInput { path: path.clone() }),
        None => Ok(()),
    }
}

/// Computes the key of the file that `path` resolves to, if it is a symbolic link.
fn compute_target_key(path: &Path) -> Option<String> {
    Some(compute_path_key(&path.is_symlink().then(|| path.canonicalize())?.ok()?))
}

/// Checks that none of `outputs` would overwrite another output or one of `inputs`.
pub fn validate_distinct_paths<'a>(
    inputs: impl IntoIterator<Item = &'a PathBuf>,
    outputs: impl IntoIterator<Item = &'a PathBuf>,
) -> CliResult<()> {
    let compute_file_keys = |path: &Path| {
        io::resolve_image_files(path).iter().map(|file| compute_path_key(file)).collect::<Vec<_>>()
    };
    let input_keys: Vec<_> = inputs
        .into_iter()
        .flat_map(|path| compute_file_keys(path).into_iter().chain(compute_target_key(path)))
        .collect();
    let mut output_keys = HashSet::new();
    for path in outputs {
        ensure!(
            compute_file_keys(path).into_iter().all(|key| output_keys.insert(key)),
            CliError::DuplicateOutputPath { path: path.clone() }
        );
        ensure!(
            !input_keys.contains(&compute_path_key(path)),
            CliError::OutputOverwritesInput { path: path.clone() }
        );
    }
    Ok(())
}

/// Makes `path` absolute without resolving symbolic links: in a git-annex dataset, only the links
/// have meaningful names. A path without a file name, such as `..`, is canonicalized.
fn make_absolute_path(path: &Path) -> PathBuf {
    let result = if path.file_name().is_some() { absolute(path) } else { path.canonicalize() };
    result.unwrap_or_else(|_| path.to_owned())
}

/// Computes a key that is equal for two paths of one file, even on a case-insensitive file system.
pub fn compute_path_key(path: &Path) -> String {
    let path = make_absolute_path(path);
    let directory = path.parent().and_then(|directory| directory.canonicalize().ok());
    let resolved_path =
        directory.zip(path.file_name()).map(|(directory, file_name)| directory.join(file_name));
    resolved_path.unwrap_or(path).to_string_lossy().to_lowercase()
}
