import static java.nio.charset.StandardCharsets.UTF_8;

import ai.onnxruntime.*;
import java.io.ByteArrayOutputStream;
import java.util.*;

/**
 * A string tensor in true UTF-8.
 *
 * <p>ONNX Runtime's Java binding passes strings in JNI's modified UTF-8, which spells NUL and
 * whatever lies above U+FFFF (emoji, rare Han) with other bytes, so they would hash to another
 * slot. Such rows take a detour: a graph whose only output is a constant that holds them.
 */
final class Utf8Tensor implements AutoCloseable {
  final OnnxTensor tensor;
  private OrtSession detour;

  Utf8Tensor(OrtEnvironment ort, String[][] rows) throws OrtException {
    String[] cells = Arrays.stream(rows).flatMap(Arrays::stream).toArray(String[]::new);
    if (String.join("", cells).chars().noneMatch(c -> c == 0 || Character.isSurrogate((char) c))) {
      tensor = OnnxTensor.createTensor(ort, cells, new long[] {rows.length, rows[0].length});
      return;
    }
    // The numbers are those of the fields in onnx.proto. The type 8 is STRING.
    byte[] name = "texts".getBytes(UTF_8);
    var constant = new Message().put(1, rows.length).put(1, rows[0].length).put(2, 8).put(8, name);
    for (String cell : cells) constant.put(6, cell.getBytes(UTF_8));
    var type = new Message().put(1, new Message().put(1, 8));
    var output = new Message().put(1, name).put(2, type);
    var graph = new Message().put(2, name).put(5, constant).put(12, output);
    var model = new Message().put(1, 9).put(7, graph).put(8, new Message().put(2, 20));
    try (var options = new OrtSession.SessionOptions()) {
      options.setIntraOpNumThreads(1);
      detour = ort.createSession(model.toByteArray(), options);
    }
    tensor = (OnnxTensor) detour.run(Map.of()).get(0);
  }

  @Override
  public void close() throws OrtException {
    tensor.close();
    if (detour != null) detour.close();
  }

  /** As much of Protocol Buffers as that graph needs. */
  private static final class Message extends ByteArrayOutputStream {
    Message put(int field, int number) {
      return varint(field << 3).varint(number);
    }

    Message put(int field, byte[] bytes) {
      varint(field << 3 | 2).varint(bytes.length).writeBytes(bytes);
      return this;
    }

    Message put(int field, Message inner) {
      return put(field, inner.toByteArray());
    }

    private Message varint(int number) {
      for (; number > 127; number >>>= 7) write(number & 127 | 128);
      write(number);
      return this;
    }
  }
}
