import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.*;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.locks.*;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.*;

/** Follows a model topic, as docs/model-contract.md describes. Thread-safe. */
public final class Bidder {
  private static final ObjectMapper JSON = new ObjectMapper();

  private final Map<String, byte[]> records = new HashMap<>(); // the latest of each key
  private final ReentrantReadWriteLock lock = new ReentrantReadWriteLock();
  private final CountDownLatch ready = new CountDownLatch(1);
  private Version serving;
  private byte[] triedManifest;

  /** Reads a JSON row from each line of standard input, and prints its scores. */
  public static void main(String[] arguments) throws Exception {
    if (arguments.length < 2 || arguments.length > 3) {
      System.err.println("Usage: Bidder BROKERS TOPIC [GOAL], such as 127.0.0.1:9092 bidloop.models");
      System.exit(2);
    }
    var bidder = new Bidder(arguments[0], arguments[1]);
    String goal = arguments.length > 2 ? arguments[2] : null;
    var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = lines.readLine()) != null; ) {
      var scores = bidder.score(List.of(JSON.readTree(line)), goal);
      var answer = JSON.createObjectNode().put("version", scores.version());
      scores.outputs().forEach((name, values) -> answer.put(name, (double) values[0]));
      System.out.println(answer);
    }
  }

  /** Returns once there is a version to score with. */
  public Bidder(String brokers, String topic) throws InterruptedException {
    Map<String, Object> settings =
        Map.of(
            "bootstrap.servers", brokers,
            "isolation.level", "read_committed",
            "auto.offset.reset", "earliest",
            "allow.auto.create.topics", false);
    var consumer =
        new KafkaConsumer<>(settings, new StringDeserializer(), new ByteArrayDeserializer());
    var follower = new Thread(() -> follow(consumer, new TopicPartition(topic, 0)), "model");
    follower.setDaemon(true);
    follower.start();
    ready.await();
  }

  /** With a null goal, the plain outputs follow each row's campaign. */
  public Version.Scores score(List<JsonNode> rows, String goal) throws Exception {
    lock.readLock().lock(); // a session must not be closed while it runs
    try {
      return goal == null ? serving.score(rows) : serving.score(rows, goal);
    } finally {
      lock.readLock().unlock();
    }
  }

  private void follow(KafkaConsumer<String, byte[]> consumer, TopicPartition partition) {
    consumer.assign(List.of(partition)); // no group: every bidder reads everything
    while (true) {
      try {
        for (var record : consumer.poll(Duration.ofMillis(200))) {
          if (record.value() == null) records.remove(record.key());
          else records.put(record.key(), record.value());
        }
        if (consumer.currentLag(partition).orElse(1) == 0) takeCurrent();
      } catch (Exception problem) {
        System.err.println("The version in service stays: " + problem);
        LockSupport.parkNanos(200_000_000);
      }
    }
  }

  private void takeCurrent() throws Exception {
    if (!records.containsKey("current")) return;
    String number = JSON.readTree(records.get("current")).path("version").asText();
    byte[] manifestBytes = records.get("manifest/" + number);
    if (manifestBytes == null || manifestBytes == triedManifest) return;
    triedManifest = manifestBytes;

    JsonNode manifest = JSON.readTree(manifestBytes);
    var onnx = new ByteArrayOutputStream();
    for (int index = 0; index < manifest.path("chunks").asInt(); index++) {
      onnx.write(Objects.requireNonNull(records.get("chunk/" + number + "/" + index), "a chunk"));
    }
    Version next = new Version(manifest, onnx.toByteArray()), old = serving;
    lock.writeLock().lock();
    serving = next;
    lock.writeLock().unlock();
    ready.countDown();
    if (old != null) old.close();
  }
}
