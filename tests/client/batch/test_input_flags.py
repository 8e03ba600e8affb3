"""The flags of `structgen extract` that decide what one request's document is."""

TEXT = "The first sentence is here. And a second one follows it.\n" * 40


def test_format_overrules_the_files_name(command):
    (command.folder / "in.txt").write_text("one\ntwo\n")
    assert command.run("--format", "lines", source="in.txt") == 0
    assert [echo for _, echo in command.echoes()] == ["one", "two"]
    assert command.run("--format", "text", "--overwrite", source="in.txt") == 0
    assert [echo.split() for _, echo in command.echoes()] == [["one", "two"]]


def test_chunk_tokens_splits_a_document_that_fits_the_context(command, server):
    command.write_input([{"id": 1, "text": TEXT}])
    assert command.run() == 0
    assert len(server.bodies) == 1
    assert command.run("--chunk-tokens", 200, "--overwrite") == 0
    chunks = server.documents[1:]
    assert len(chunks) >= 3 and max(map(len, chunks)) < len(TEXT) / 2
