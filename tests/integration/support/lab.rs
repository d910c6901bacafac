//! A real one-node Kubernetes cluster, run by the script in `tests/kube-lab`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use parking_lot::{Mutex, MutexGuard};

use super::process::GPUPIPE;
use super::{needs, nvidia};

pub(crate) const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub(crate) struct Lab {
    home: PathBuf,
    pub folder: tempfile::TempDir,
    /// Held for the cluster's lifetime, since only one cluster can run at a time.
    _exclusive: MutexGuard<'static, ()>,
}

impl Lab {
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(format!("{ROOT}/tests/kube-lab/kube-lab"));
        command
            .args(arguments.split(' '))
            .env("KUBE_LAB_HOME", &self.home)
            .current_dir(&self.folder);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    #[track_caller]
    pub(crate) fn run(&self, arguments: &str, input: &str) -> String {
        let mut child = self.command(arguments).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub(crate) fn kubectl(&self, arguments: &str) -> String {
        self.run(&format!("exec kubectl {arguments}"), "")
    }

    #[track_caller]
    pub(crate) fn apply(&self, manifest: impl ToString) {
        self.run("exec kubectl apply -f -", &manifest.to_string());
    }

    /// Fetches a URL from inside the cluster's network. Returns an empty string if the request
    /// fails.
    pub(crate) fn get(&self, url: &str) -> String {
        let busybox = self.home.join("lab-programs/debian/bin/busybox");
        let mut command = self.command("exec");
        command.arg(busybox).args(["wget", "-Y", "off", "-qO-", url]);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    }

    /// Atomically replaces a file in the lab's folder.
    pub(crate) fn write(&self, name: &str, text: &str) {
        let temporary = self.folder.path().join("temporary");
        std::fs::write(&temporary, text).unwrap();
        std::fs::rename(temporary, self.folder.path().join(name)).unwrap();
    }

    /// Starts a cluster with these `gpus`, and loads the image `lab/gpupipe:1`. The image has the
    /// NVIDIA test library as `/lib/libnvidia-ml.so.1`.
    pub(crate) fn start(gpus: &str) -> Option<Self> {
        static EXCLUSIVE: Mutex<()> = Mutex::new(());
        let lab = Self {
            home: needs::kube_lab()?,
            folder: tempfile::tempdir().unwrap(),
            _exclusive: EXCLUSIVE.lock(),
        };
        lab.write("gpus.conf", gpus);
        for (name, file) in [("gpupipe", Path::new(GPUPIPE)), ("nvml.so", &nvidia::library())] {
            std::os::unix::fs::symlink(file, lab.folder.path().join(name)).unwrap();
        }
        // A test run that was killed may have left its cluster running.
        lab.run("down", "");
        lab.run("up gpus.conf", "");
        lab.run("load-image lab/gpupipe:1 gpupipe nvml.so:/lib/libnvidia-ml.so.1", "");
        Some(lab)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for arguments in [
                "exec kubectl get pods -A",
                "exec kubectl logs --prefix --tail=40 -l app.kubernetes.io/name=gpupipe",
            ] {
                let output = self.command(arguments).output().unwrap();
                eprintln!(
                    "--- {arguments}\n{}",
                    String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
                );
            }
        }
        self.command("down").output().ok();
    }
}
