//! A server of our own: it listens only on loopback, and leaves nothing behind.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, TempDir};

pub(super) const ACCESS_KEY: &str = "HIPFILETESTACCESSKEY";
pub(super) const SECRET_KEY: &str = "hipfile-test-secret-key";
pub(super) const BUCKET: &str = "hipfile-test";

/// A server starts in under 20 s on an idle machine. The rest is for a busy one.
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

pub(super) type Variables = Vec<(&'static str, String)>;

/// How to start a server, and how to use it.
pub(super) struct Recipe {
    /// It gets no environment but what this sets.
    pub(super) command: Command,
    /// Where it runs.
    pub(super) folder: TempDir,
    /// What it makes outside that folder.
    pub(super) sockets: Vec<String>,
    /// What must succeed, in this order, before it can be used.
    pub(super) steps: Vec<Step>,
    /// What leads a client to it.
    pub(super) variables: Variables,
}

/// What leads a client to an S3 server.
pub(super) fn s3_variables(port: u16, region: &str) -> Variables {
    vec![
        ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{port}")),
        ("AWS_ACCESS_KEY_ID", ACCESS_KEY.into()),
        ("AWS_SECRET_ACCESS_KEY", SECRET_KEY.into()),
        ("AWS_REGION", region.into()),
    ]
}

/// The server stops when this is dropped.
pub(crate) struct Server {
    keeper: Child,
    variables: Variables,
    _folder: TempDir,
}

impl Server {
    pub(super) fn start(recipe: Recipe) -> Result<Self> {
        let Recipe { command, folder, sockets, steps, variables } = recipe;
        let log = folder.path().join("log");
        let mut log = File::options().create_new(true).read(true).append(true).open(log)?;
        let keeper = Command::new("/bin/sh")
            .args(["-c", KEEPER, "keeper"])
            .arg(folder.path())
            .arg(sockets.join(" "))
            .arg(command.get_program())
            .args(command.get_args())
            // The server would take keys, proxies and settings from the user's environment.
            .env_clear()
            .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .env("HOME", folder.path())
            .env("TMPDIR", folder.path())
            .current_dir(folder.path())
            // A signal to xtask's group must not end the keeper before it has cleaned up.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .spawn()?;
        let mut server = Self { keeper, variables, _folder: folder };
        if let Err(error) = steps.iter().try_for_each(|step| server.repeat(step)) {
            let mut text = String::new();
            log.rewind()?;
            log.read_to_string(&mut text)?;
            let program = command.get_program().display();
            return Err(error.context(format!("{program} did not start. Its log:\n{text}")));
        }
        Ok(server)
    }

    /// Gives a command the server's address and keys, and a bucket that starts out empty. It gets
    /// none of the user's variables that could lead it elsewhere.
    pub(crate) fn client<'a>(&self, command: Cmd<'a>) -> Cmd<'a> {
        let inherited = std::env::vars_os().map(|(name, _)| name).filter(leads_elsewhere);
        inherited
            .fold(command, Cmd::env_remove)
            .envs(self.variables.iter().cloned())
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
            eprintln!("cannot wait for the server to stop: {error}");
        }
    }
}

fn leads_elsewhere(variable: &OsString) -> bool {
    let name = variable.to_string_lossy().to_uppercase();
    name.starts_with("AWS_") || name.starts_with("AZURE_") || name.ends_with("_PROXY")
}

pub(super) fn free_ports<const N: usize>() -> Result<[u16; N]> {
    // All are held until the last is chosen, so that no two are the same.
    let mut held = Vec::new();
    let mut ports = [0; N];
    for port in &mut ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        *port = listener.local_addr()?.port();
        held.push(listener);
    }
    Ok(ports)
}

/// A request of the start-up, and the status that shows it done.
pub(super) struct Step {
    pub(super) port: u16,
    pub(super) request: String,
    pub(super) body: &'static str,
    pub(super) status: u16,
}

impl Step {
    pub(super) fn new(port: u16, request: String, status: u16) -> Self {
        Self { port, request, body: "", status }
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
