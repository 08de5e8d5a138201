//! `import` names the format of a file that is not JSON Lines, and the conversion.

use std::fs;

use super::Shell;

#[test]
fn other_format_is_named_with_its_conversion() {
    let encode_utf16 = |text: &str, encode_unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
        text.encode_utf16().flat_map(encode_unit).collect()
    };
    let record = "{\"key\": \"a\", \"value\": 1}\n";
    let record_with_bom = format!("\u{feff}{record}");
    let cases: [(&[u8], &str, &str); 16] = [
        (b"[{\"key\": \"a\", \"value\": 1}]", "a JSON array", "jq -c '.[]'"),
        (b"\xef\xbb\xbf\r\n[\r\n  {\r\n    \"key\": \"a\"\r\n  }\r\n]", "a JSON array", "jq -c '.[]'"),
        (b"{\n  \"key\": \"a\",\n  \"value\": 1\n}\n", "pretty-printed JSON", "jq -c ."),
        (b"{\"key\": \"a\",\n \"value\": 1}\n", "pretty-printed JSON", "jq -c ."),
        (b"{\"key\": \"a\", \"value\": 1}{\"key\": \"b\", \"value\": 1}", "concatenated JSON", "jq -c ."),
        (b"key,value\na,1\n", "CSV", "mlr --icsv --ojsonl"),
        (b"\"key\",\"value\"\r\n\"caf\xe9\",\"1\"\r\n", "CSV", "mlr --icsv --ojsonl"),
        (b"key;value\na;1,5\n", "CSV", "--ifs ';'"),
        (b"key\tvalue\na\t1,5\n", "TSV", "mlr --itsv --ojsonl"),
        (&encode_utf16(&record_with_bom, u16::to_le_bytes), "UTF-16", "iconv -f UTF-16 "),
        (&encode_utf16(&record_with_bom, u16::to_be_bytes), "UTF-16", "iconv -f UTF-16 "),
        (&encode_utf16(record, u16::to_le_bytes), "UTF-16", "iconv -f UTF-16LE "),
        (&encode_utf16(record, u16::to_be_bytes), "UTF-16", "iconv -f UTF-16BE "),
        (b"\x1f\x8b\x08\x00\x00\x00\x00\x00", "gzip", "gzip -dc"),
        (b"\x28\xb5\x2f\xfd\x04\x58", "zstd", "zstd -dc"),
        (b"PK\x03\x04\x14\x00", "ZIP", "unzip -p"),
    ];
    for (contents, format, conversion) in cases {
        let shell = Shell::new();
        fs::write(shell.path("input"), contents).unwrap();
        for result in [shell.run("import input"), shell.feed("import - --key-field key", contents)] {
            assert!(result.err.contains(conversion), "{format}: {result:?}");
            result.fails(2, format);
        }
    }
}

#[test]
fn config_file_in_other_format_is_named() {
    let shell = Shell::new();
    let utf16: Vec<u8> = "\u{feff}log = 'warn'".encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(shell.path("node.toml"), utf16).unwrap();
    shell.run("serve --config node.toml").fails(2, "iconv -f UTF-16 ");
}

#[test]
fn syntax_outside_json_is_named() {
    let shell = Shell::new();
    for (line, cause) in [
        (r#"{"key": "a", "value": NaN}"#, "no NaN or Infinity"),
        (r#"{"key": "é", "value": -Infinity}"#, "no NaN or Infinity"),
        ("# exported on Monday", "no comments"),
        ("```json", "found \"```json\""),
    ] {
        shell.feed("import -", line).fails(2, cause);
    }
}

#[test]
fn non_ascii_space_or_quote_in_config_file_is_named() {
    let shell = Shell::new();
    for (line, cause) in [("log\u{a0}= 'warn'", "U+00A0"), ("log = \u{201c}warn\u{201d}", "U+201C")] {
        fs::write(shell.path("node.toml"), format!("listen = 'invalid'\n{line}")).unwrap();
        shell.run("serve --config node.toml").fails(2, cause);
    }
}
