//! A fork after a URL has been opened, and before any device has. This has a process to itself.
#![allow(unsafe_code)]

use anyhow::{Result, ensure};
use hipfile::remote::Bucket;
use hipfile::{Device, Draft, RegisteredFile};
use hipfile_test_server::Server;

fn in_child(inherited: &RegisteredFile, url: &str) -> Result<()> {
    let buffer = Device::host()?.alloc::<u8>(4)?;
    let refusal = inherited.read_at(&buffer, 0).map_err(|error| error.to_string());
    ensure!(refusal.is_err_and(|message| message.contains("forked")));
    RegisteredFile::open(url)?.read_exact_at(&buffer, 0)?;
    ensure!(buffer.to_vec()? == b"data");
    Ok(())
}

#[test]
fn a_forked_child_opens_urls_of_its_own() -> Result<()> {
    let server = Server::start();
    server.put("bucket/key", b"data");
    Bucket::new("s3://bucket")
        .option("aws_endpoint_url", server.url())
        .option("aws_access_key_id", "id")
        .option("aws_secret_access_key", "key")
        .register()?;
    let url = "s3://bucket/key";
    let file = RegisteredFile::open(url)?;
    let draft = Draft::new("s3://bucket/empty")?;
    // SAFETY: the child only calls the library under test, and then exits without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(draft);
        let status = i32::from(in_child(&file, url).is_err());
        // SAFETY: this ends the process, and runs nothing of the parent's.
        unsafe { libc::_exit(status) };
    }
    let mut status = -1;
    // SAFETY: the status is a live integer.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0);
    Ok(draft.commit()?)
}
