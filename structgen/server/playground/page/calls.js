// A body of /extract as a call that can be pasted into a shell or a program. Neither holds the key itself.

const serverUrl = () => new URL(".", location.href).href.replace(/\/$/, "");

/** The body goes to standard input, since one argument has no room for a long document. */
export function asCurl(body, hasKey) {
  const key = hasKey ? ['-H "Authorization: Bearer ${STRUCTGEN_API_KEY:?set this variable to your key}"'] : [];
  const url = `${serverUrl()}/extract`.replaceAll("'", "%27");
  const parts = [`curl '${url}'`, "-H 'Content-Type: application/json'", ...key, "--data-binary @- <<'BODY'"];
  return `${parts.join(" \\\n  ")}\n${JSON.stringify(body, null, 2)}\nBODY\n`;
}

/** JSON escapes a string as Python does. Triple quotes let it keep its lines and double quotes. */
function literal(text) {
  const respelt = {"\\n": "\n", '\\"': '"', "'": "\\'"};
  return `'''${JSON.stringify(text).slice(1, -1).replace(/\\.|'/g, (piece) => respelt[piece] ?? piece)}'''`;
}

export function asPython(body, hasKey) {
  return [
    "from structgen import Client",
    "",
    `text = ${literal(body.text)}`,
    `schema = ${literal(body.json_schema)}`,
    ...(body.images ? [`images = ${JSON.stringify(body.images)}`] : []),
    "",
    ...(hasKey ? ['# The key is read from $STRUCTGEN_API_KEY. Or pass api_key="<your key>".'] : []),
    `with Client(${JSON.stringify(serverUrl())}) as client:`,
    `    result = client.extract(text, schema${body.images ? ", images=images" : ""})`,
    "print(result.text)",
    "",
  ].join("\n");
}
