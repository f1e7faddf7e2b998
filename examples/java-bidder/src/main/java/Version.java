import ai.onnxruntime.*;
import com.fasterxml.jackson.databind.JsonNode;
import java.security.MessageDigest;
import java.time.Instant;
import java.util.*;

/** One model version. It exists only if it has its checksum and reproduces its example rows. */
public final class Version implements AutoCloseable {
  public record Scores(long version, Map<String, float[]> outputs) {}

  private static final OrtEnvironment ORT = OrtEnvironment.getEnvironment();

  private final JsonNode manifest;
  private final OrtSession session;

  public Version(JsonNode manifest, byte[] onnx) throws Exception {
    this.manifest = manifest;
    require(manifest.path("format").asInt() == 1, "its format is not 1");
    String sha256 = HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(onnx));
    require(sha256.equals(manifest.path("sha256").asText()), "its sha256 is wrong");
    try (var options = new OrtSession.SessionOptions()) {
      options.setIntraOpNumThreads(1); // no pool, so nothing spins while the bidder is idle
      session = ORT.createSession(onnx, options);
    }
    try {
      require(!manifest.path("examples").isEmpty(), "it has no example rows");
      for (JsonNode example : manifest.get("examples")) check(example);
    } catch (Exception problem) {
      session.close();
      throw problem;
    }
  }

  /** Each row is an object of raw field values. A multi-valued field is an array. */
  public Scores score(List<JsonNode> rows) throws OrtException {
    var texts = new String[rows.size()][];
    var numbers = new float[rows.size()][];
    var times = new long[rows.size()];
    for (int at = 0; at < rows.size(); at++) {
      JsonNode row = rows.get(at);
      var left = new HashMap<String, Deque<String>>(); // a repeated name takes the next value
      var cells = new ArrayList<String>();
      for (JsonNode name : manifest.get("categorical")) {
        var values = left.computeIfAbsent(name.asText(), key -> valuesOf(row.path(key)));
        cells.add(values.isEmpty() ? "" : values.pop());
      }
      texts[at] = cells.toArray(String[]::new);
      numbers[at] = new float[manifest.get("numeric").size()];
      for (int column = 0; column < numbers[at].length; column++) {
        numbers[at][column] = numberOf(row.path(manifest.get("numeric").get(column).asText()));
      }
      times[at] = row.path("time").asLong(Instant.now().getEpochSecond());
    }
    return run(texts, numbers, times);
  }

  /** One goal's outputs under the plain names, whatever goal the service gives the campaign. */
  public Scores score(List<JsonNode> rows, String goal) throws OrtException {
    require(manifest.path("goals").has(goal), "it does not predict the goal " + goal);
    Scores all = score(rows);
    var outputs = new LinkedHashMap<String, float[]>();
    if (all.outputs().containsKey("p_click")) outputs.put("p_click", all.outputs().get("p_click"));
    for (JsonNode name : manifest.get("goals").get(goal).get("outputs")) {
      outputs.put(name.asText().split("\\.")[0], all.outputs().get(name.asText()));
    }
    return new Scores(all.version(), outputs);
  }

  private Scores run(String[][] texts, float[][] numbers, long[] times) throws OrtException {
    Set<String> wanted = session.getInputNames();
    try (var categorical = wanted.contains("categorical") ? new Utf8Tensor(ORT, texts) : null;
        var numeric = wanted.contains("numeric") ? OnnxTensor.createTensor(ORT, numbers) : null;
        var time = wanted.contains("time") ? OnnxTensor.createTensor(ORT, times) : null) {
      var inputs = new HashMap<String, OnnxTensor>();
      if (categorical != null) inputs.put("categorical", categorical.tensor);
      if (numeric != null) inputs.put("numeric", numeric);
      if (time != null) inputs.put("time", time);
      var outputs = new LinkedHashMap<String, float[]>();
      try (var result = session.run(inputs)) {
        for (var each : result) outputs.put(each.getKey(), (float[]) each.getValue().getValue());
      }
      return new Scores(manifest.get("version").asLong(), outputs);
    }
  }

  private void check(JsonNode example) throws OrtException {
    var texts = new String[1][example.get("categorical").size()];
    Arrays.setAll(texts[0], column -> example.get("categorical").get(column).asText());
    var numbers = new float[1][example.get("numeric").size()];
    for (int column = 0; column < numbers[0].length; column++) {
      numbers[0][column] = numberOf(example.get("numeric").get(column));
    }
    var found = run(texts, numbers, new long[] {example.path("time").asLong()}).outputs();
    for (var output : example.get("outputs").properties()) {
      double stated = output.getValue().asDouble(), gap = found.get(output.getKey())[0] - stated;
      require(Math.abs(gap) <= 1e-7 + 1e-4 * Math.abs(stated), "an example row scores otherwise");
    }
  }

  private static Deque<String> valuesOf(JsonNode field) {
    var values = new ArrayDeque<String>();
    for (JsonNode value : field.isArray() ? field : List.of(field)) {
      if (value.isValueNode() && !value.isNull()) values.add(value.asText());
    }
    return values;
  }

  private static float numberOf(JsonNode field) {
    return (float) field.asDouble(Double.NaN);
  }

  private void require(boolean holds, String problem) {
    if (holds) return;
    throw new IllegalArgumentException("version " + manifest.path("version") + ": " + problem);
  }

  @Override
  public void close() throws OrtException {
    session.close();
  }
}
