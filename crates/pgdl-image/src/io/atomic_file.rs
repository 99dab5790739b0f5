//! A temporary file that appears at its target path atomically, once it is complete.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::{NamedTempFile, TempPath};

use super::Overwrite;

/// The paths of the named temporary files, which would otherwise outlive the process.
static TEMP_PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn lock_temp_paths() -> MutexGuard<'static, Vec<PathBuf>> {
    TEMP_PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes the temporary files of unfinished outputs, and exits the process with `exit_code`.
///
/// This is for a signal handler. On Linux the files are usually anonymous, and need no removal.
pub fn remove_temp_files_and_exit(exit_code: i32) -> ! {
    let paths = lock_temp_paths();
    paths.iter().for_each(|path| drop(fs::remove_file(path)));
    std::process::exit(exit_code)
}

#[derive(Debug)]
pub(crate) struct AtomicFile {
    pub file: File,
    temp_path: Option<RegisteredTempPath>,
}

/// A temporary path that is listed in [`TEMP_PATHS`] until it is dropped.
#[derive(Debug)]
struct RegisteredTempPath {
    /// Removes the file when dropped. `None` once the file is persisted.
    guard: Option<TempPath>,
    path: PathBuf,
}

impl RegisteredTempPath {
    /// Calls `create_file` with a unique hidden path in the directory of `target`, and registers it.
    fn new<T>(
        target: &Path,
        create_file: impl FnMut(&Path) -> io::Result<T>,
    ) -> io::Result<(T, Self)> {
        let mut paths = lock_temp_paths();
        let temp_file = tempfile::Builder::new()
            .prefix(".pgdl-")
            .make_in(get_parent_directory(target), create_file);
        let (file, guard) = temp_file.map(NamedTempFile::into_parts)?;
        let path = guard.to_path_buf();
        paths.push(path.clone());
        Ok((file, Self { guard: Some(guard), path }))
    }
}

impl Drop for RegisteredTempPath {
    fn drop(&mut self) {
        self.guard.take();
        lock_temp_paths().retain(|path| *path != self.path);
    }
}

/// Returns the directory that contains `path`, which is `.` for a bare file name.
pub(crate) fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|directory| *directory != Path::new("")).unwrap_or(Path::new("."))
}

impl AtomicFile {
    /// Creates a temporary file in the directory of `target`, anonymous if the system supports that.
    pub fn create_for_target(target: &Path) -> io::Result<Self> {
        if let Some(file) = system::create_anonymous_file(get_parent_directory(target)) {
            return Ok(Self { file, temp_path: None });
        }
        // Use default permissions: the files that tempfile creates are readable only by their owner.
        let (file, temp_path) = RegisteredTempPath::new(target, |path| File::create_new(path))?;
        Ok(Self { file, temp_path: Some(temp_path) })
    }

    pub fn is_anonymous(&self) -> bool {
        self.temp_path.is_none()
    }

    /// Reserves `byte_count` bytes where the system supports that, so that a full disk fails early.
    pub fn preallocate_bytes(&self, byte_count: u64) -> io::Result<()> {
        system::preallocate_bytes(&self.file, byte_count)
    }

    /// Links or renames the file to `target` atomically.
    pub fn persist_to(self, target: &Path, overwrite: Overwrite) -> io::Result<()> {
        let mut temp_path = match self.temp_path {
            Some(temp_path) => temp_path,
            None => match system::link_file(&self.file, target) {
                // A hard link cannot replace a file, so link to a temporary path and rename that.
                Err(_) if overwrite == Overwrite::Replace => {
                    RegisteredTempPath::new(target, |path| system::link_file(&self.file, path))?.1
                }
                result => return result,
            },
        };
        let guard = temp_path.guard.take().expect("a temporary file is persisted only once");
        match overwrite {
            Overwrite::Refuse => {
                guard.persist_noclobber(target).or_else(|error| match error.error.kind() {
                    io::ErrorKind::AlreadyExists => Err(error.error),
                    _ => persist_over_placeholder(error.path, target),
                })
            }
            Overwrite::Replace => Ok(guard.persist(target)?),
        }
    }
}

/// Reserves `target` with an empty file, and renames `source` over that. This serves the file systems
/// that have neither hard links nor an exclusive rename, such as SMB and FUSE.
fn persist_over_placeholder(source: TempPath, target: &Path) -> io::Result<()> {
    File::create_new(target)?;
    Ok(source.persist(target).inspect_err(|_| drop(fs::remove_file(target)))?)
}

#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsRawFd;
    use std::sync::LazyLock;

    use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, fallocate, linkat, open};
    use rustix::io::Errno;

    use super::*;

    const FD_DIRECTORY: &str = "/proc/self/fd";

    /// Creates an `O_TMPFILE` file, which the kernel removes even if the process is killed. Returns
    /// `None` if the file system does not support that.
    pub fn create_anonymous_file(directory: &Path) -> Option<File> {
        static CAN_LINK: LazyLock<bool> = LazyLock::new(|| Path::new(FD_DIRECTORY).exists());
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        CAN_LINK.then(|| open(directory, flags, Mode::from_raw_mode(0o666)).ok())?.map(File::from)
    }

    pub fn link_file(file: &File, target: &Path) -> io::Result<()> {
        Ok(linkat(
            CWD,
            format!("{FD_DIRECTORY}/{}", file.as_raw_fd()),
            CWD,
            target,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }

    pub fn preallocate_bytes(file: &File, byte_count: u64) -> io::Result<()> {
        match fallocate(file, FallocateFlags::KEEP_SIZE, 0, byte_count) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::*;

    pub fn create_anonymous_file(_: &Path) -> Option<File> {
        None
    }

    pub fn link_file(_: &File, _: &Path) -> io::Result<()> {
        unreachable!("anonymous files exist only on Linux")
    }

    pub fn preallocate_bytes(_: &File, _: u64) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholder_is_replaced_but_an_existing_file_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let target = directory.path().join("output");
        for (contents, expected) in
            [("first", Ok(())), ("second", Err(io::ErrorKind::AlreadyExists))]
        {
            let source = NamedTempFile::new_in(&directory).unwrap().into_temp_path();
            fs::write(&source, contents).unwrap();
            assert_eq!(
                persist_over_placeholder(source, &target).map_err(|error| error.kind()),
                expected
            );
            assert_eq!(fs::read_to_string(&target).unwrap(), "first");
        }
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}
