//! A seaweedfs of our own: it listens only on loopback, and leaves nothing behind.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use xshell::{Cmd, Shell, TempDir};

use crate::tools;

const PACKAGE: &str = "seaweedfs=4.18";
const ACCESS_KEY: &str = "HIPFILETESTACCESSKEY";
const SECRET_KEY: &str = "hipfile-test-secret-key";
const BUCKET: &str = "hipfile-test";

/// It starts in under 20 s on an idle machine. The rest is for a busy one.
const START_LIMIT: Duration = Duration::from_secs(120);

/// Runs the server until standard input closes, and then removes its files. The kernel closes
/// that pipe however xtask ends, so the server does not outlive even a SIGKILL.
const KEEPER: &str = r#"
folder=$1
sockets=$2
shift 2
exec 3<&0
"$@" &
server=$!
(read -r _ <&3; kill -KILL $server) &
reader=$!
wait $server
kill $reader 2>/dev/null
rm -rf "$folder" $sockets
"#;

/// The server stops when this is dropped.
pub(crate) struct Server {
    keeper: Child,
    port: u16,
    _folder: TempDir,
}

impl Server {
    /// Returns the server's program.
    pub(crate) fn install(shell: &Shell) -> Result<PathBuf> {
        Ok(tools::conda(shell, "seaweedfs", &[PACKAGE])?.join("bin/weed"))
    }

    /// Returns once the server takes uploads.
    pub(crate) fn start(shell: &Shell) -> Result<Self> {
        let weed = Self::install(shell)?;
        let folder = shell.create_temp_dir()?;
        let identities = json!({ "identities": [{
            "name": "tests",
            "credentials": [{ "accessKey": ACCESS_KEY, "secretKey": SECRET_KEY }],
            "actions": ["Admin", "Read", "Write", "List", "Tagging"],
        }] });
        shell.write_file(folder.path().join("identities.json"), identities.to_string())?;
        let mut log = File::options()
            .create_new(true)
            .read(true)
            .append(true)
            .open(folder.path().join("log"))?;

        let services = Service::on_free_ports()?;
        let [master, _, filer, s3] = &services;
        let keeper = Command::new("/bin/sh")
            .args(["-c", KEEPER, "keeper"])
            .arg(folder.path())
            .arg(services.each_ref().map(Service::socket).join(" "))
            .arg(weed)
            .args(["-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"])
            .args(["-master.telemetry=false", "-master.peers=none"])
            // Each bucket takes seven volumes at once. They grow only as they are filled.
            .args(["-master.volumeSizeLimitMB=1024", "-volume.max=256", "-volume.minFreeSpace=0"])
            .args(["-filer", "-filer.localSocket=filer.sock"])
            .args(["-s3", "-s3.config=identities.json", "-s3.localSocket=s3.sock"])
            .args(["-s3.port.iceberg=0", "-s3.iam=false"])
            .args(services.iter().flat_map(Service::flags))
            // The server would take keys, proxies and settings from the user's environment.
            .env_clear()
            .env("HOME", folder.path())
            .env("TMPDIR", folder.path())
            .current_dir(folder.path())
            // A signal to xtask's group must not end the keeper before it has cleaned up.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .spawn()?;
        let mut server = Self { keeper, port: s3.http, _folder: folder };

        let steps = [
            Step::new(filer, format!("POST /buckets/{BUCKET}/"), 201),
            // This makes the first volume, once the volume server has joined the master.
            Step::new(master, format!("GET /dir/assign?collection={BUCKET}"), 200),
            // A new master that has a volume waits some 15 s for more servers to join. Uploads
            // stall or fail meanwhile, so one is made here, outside the bucket.
            Step { body: "x", ..Step::new(filer, "PUT /first-upload".into(), 201) },
            // This shows that the server enforces its keys.
            Step::new(s3, format!("GET /{BUCKET}"), 403),
        ];
        if let Err(error) = steps.iter().try_for_each(|step| server.repeat(step)) {
            let mut text = String::new();
            log.rewind()?;
            log.read_to_string(&mut text)?;
            return Err(error.context(format!("seaweedfs did not start. Its log:\n{text}")));
        }
        Ok(server)
    }

    /// Gives a command the server's address and keys, and a bucket that starts out empty. It gets
    /// none of the user's variables that could lead it elsewhere.
    pub(crate) fn client<'a>(&self, command: Cmd<'a>) -> Cmd<'a> {
        let inherited = std::env::vars_os().map(|(name, _)| name).filter(leads_elsewhere);
        inherited
            .fold(command, Cmd::env_remove)
            .env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", self.port))
            .env("AWS_ACCESS_KEY_ID", ACCESS_KEY)
            .env("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
            .env("AWS_REGION", "us-east-1")
            .env("HIPFILE_TEST_BUCKET", BUCKET)
    }

    fn repeat(&mut self, step: &Step) -> Result<()> {
        let start = Instant::now();
        loop {
            let answer = step.ask();
            if answer.as_ref().is_ok_and(|&status| status == step.status) {
                return Ok(());
            }
            ensure!(self.keeper.try_wait()?.is_none(), "the server has exited");
            ensure!(start.elapsed() < START_LIMIT, "`{}` still gets {answer:?}", step.request);
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes the keeper's standard input first.
        if let Err(error) = self.keeper.wait() {
            eprintln!("cannot wait for seaweedfs to stop: {error}");
        }
    }
}

fn leads_elsewhere(variable: &OsString) -> bool {
    let name = variable.to_string_lossy().to_uppercase();
    name.starts_with("AWS_") || name.ends_with("_PROXY")
}

/// Where one of the server's four services listens.
struct Service {
    name: &'static str,
    http: u16,
    grpc: u16,
}

impl Service {
    fn on_free_ports() -> Result<[Self; 4]> {
        // All are held until the last is chosen, so that no two are the same.
        let mut held = Vec::new();
        let mut port = || -> Result<u16> {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let port = listener.local_addr()?.port();
            held.push(listener);
            Ok(port)
        };
        let mut service = |name| anyhow::Ok(Self { name, http: port()?, grpc: port()? });
        Ok([service("master")?, service("volume")?, service("filer")?, service("s3")?])
    }

    fn flags(&self) -> [String; 2] {
        let Self { name, http, grpc } = self;
        [format!("-{name}.port={http}"), format!("-{name}.port.grpc={grpc}")]
    }

    /// The server makes this socket too, and has no flag to move it.
    fn socket(&self) -> String {
        format!("/tmp/seaweedfs-{}-grpc-{}.sock", self.name, self.grpc)
    }
}

/// A request of the start-up, and the status that shows it done.
struct Step {
    port: u16,
    request: String,
    body: &'static str,
    status: u16,
}

impl Step {
    fn new(service: &Service, request: String, status: u16) -> Self {
        Self { port: service.http, request, body: "", status }
    }

    fn ask(&self) -> Result<u16> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        stream.set_read_timeout(Some(START_LIMIT))?;
        let Self { request, body, .. } = self;
        let headers = format!("Host: 127.0.0.1\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        Ok(line.split(' ').nth(1).context("the answer has no status")?.parse()?)
    }
}
