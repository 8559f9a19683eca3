# Written by scripts/reference.
asyncapi: 3.0.0
info:
  title: Acclimate
  version: v1
defaultContentType: application/json
servers:
  broker:
    host: 127.0.0.1:8883
    protocol: secure-mqtt
    protocolVersion: '5'
    security:
    - type: X509
channels:
  presence:
    address: acclimate/v1/up/{device}/presence
    description: At most 1,024 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Presence:
        payload:
          $ref: '#/components/schemas/Presence'
  state:
    address: acclimate/v1/up/{device}/state
    description: At most 65,536 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      State:
        payload:
          $ref: '#/components/schemas/State'
  telemetry:
    address: acclimate/v1/up/{device}/telemetry
    description: At most 4,096 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Telemetry:
        payload:
          $ref: '#/components/schemas/Telemetry'
  results:
    address: acclimate/v1/up/{device}/results
    description: At most 262,144 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Result:
        payload:
          $ref: '#/components/schemas/Result'
  alarm:
    address: acclimate/v1/up/{device}/alarm
    description: At most 16,384 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Alarm:
        payload:
          $ref: '#/components/schemas/Alarm'
  frames:
    address: acclimate/v1/up/{device}/frames
    description: At most 1,048,576 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Frame:
        contentType: image/jpeg
        payload:
          type: string
          format: binary
        headers:
          type: object
          properties:
            header:
              type: string
              description: A Frame, as JSON.
  retrain-priority:
    address: acclimate/v1/up/{device}/retrain-priority
    description: At most 4,096 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Priority:
        payload:
          $ref: '#/components/schemas/Priority'
  fetch:
    address: acclimate/v1/up/{device}/fetch
    description: At most 1,024 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Fetch:
        payload:
          $ref: '#/components/schemas/Fetch'
  diagnosis:
    address: acclimate/v1/up/{device}/diagnosis
    description: At most 65,536 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Diagnosis:
        payload:
          $ref: '#/components/schemas/Diagnosis'
  update:
    address: acclimate/v1/up/{device}/update
    description: At most 2,097,152 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Update:
        payload:
          $ref: '#/components/schemas/Update'
  request:
    address: acclimate/v1/down/{device}/request
    description: At most 1,024 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      FrameRequest:
        payload:
          $ref: '#/components/schemas/FrameRequest'
  semantics:
    address: acclimate/v1/down/{device}/semantics
    description: At most 4,096 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Verdict:
        payload:
          $ref: '#/components/schemas/Verdict'
  labels:
    address: acclimate/v1/down/{device}/labels
    description: At most 262,144 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Labels:
        payload:
          $ref: '#/components/schemas/Labels'
  desired:
    address: acclimate/v1/down/{device}/desired
    description: At most 2,097,152 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Desired:
        payload:
          $ref: '#/components/schemas/Desired'
  address:
    address: acclimate/v1/down/{device}/address
    description: At most 8,192 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Address:
        payload:
          $ref: '#/components/schemas/Address'
  clock:
    address: acclimate/v1/down/{device}/clock
    description: At most 1,024 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Clock:
        payload:
          $ref: '#/components/schemas/Clock'
  diagnose:
    address: acclimate/v1/down/{device}/diagnose
    description: At most 1,024 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Diagnose:
        payload:
          $ref: '#/components/schemas/Diagnose'
  round:
    address: acclimate/v1/down/{device}/round
    description: At most 524,288 bytes.
    parameters:
      device:
        description: The device's name.
    messages:
      Round:
        payload:
          $ref: '#/components/schemas/Round'
  taxonomy:
    address: acclimate/v1/fleet/{group}/taxonomy
    description: At most 2,097,152 bytes.
    parameters:
      group:
        description: The group's name.
    messages:
      Taxonomy:
        payload:
          $ref: '#/components/schemas/Taxonomy'
  retrain-queue:
    address: acclimate/v1/fleet/{group}/retrain-queue
    description: At most 262,144 bytes.
    parameters:
      group:
        description: The group's name.
    messages:
      Queues:
        payload:
          $ref: '#/components/schemas/Queues'
operations:
  presence:
    action: receive
    channel:
      $ref: '#/channels/presence'
    bindings:
      mqtt:
        qos: 1
        retain: true
  state:
    action: receive
    channel:
      $ref: '#/channels/state'
    bindings:
      mqtt:
        qos: 1
        retain: true
  telemetry:
    action: receive
    channel:
      $ref: '#/channels/telemetry'
    bindings:
      mqtt:
        qos: 0
        retain: false
  results:
    action: receive
    channel:
      $ref: '#/channels/results'
    bindings:
      mqtt:
        qos: 1
        retain: false
  alarm:
    action: receive
    channel:
      $ref: '#/channels/alarm'
    bindings:
      mqtt:
        qos: 1
        retain: false
  frames:
    action: receive
    channel:
      $ref: '#/channels/frames'
    bindings:
      mqtt:
        qos: 1
        retain: false
  retrain-priority:
    action: receive
    channel:
      $ref: '#/channels/retrain-priority'
    bindings:
      mqtt:
        qos: 1
        retain: false
  fetch:
    action: receive
    channel:
      $ref: '#/channels/fetch'
    bindings:
      mqtt:
        qos: 1
        retain: false
  diagnosis:
    action: receive
    channel:
      $ref: '#/channels/diagnosis'
    bindings:
      mqtt:
        qos: 1
        retain: false
  update:
    action: receive
    channel:
      $ref: '#/channels/update'
    bindings:
      mqtt:
        qos: 1
        retain: false
  request:
    action: receive
    channel:
      $ref: '#/channels/request'
    bindings:
      mqtt:
        qos: 1
        retain: false
  semantics:
    action: receive
    channel:
      $ref: '#/channels/semantics'
    bindings:
      mqtt:
        qos: 1
        retain: false
  labels:
    action: receive
    channel:
      $ref: '#/channels/labels'
    bindings:
      mqtt:
        qos: 1
        retain: false
  desired:
    action: receive
    channel:
      $ref: '#/channels/desired'
    bindings:
      mqtt:
        qos: 1
        retain: true
  address:
    action: receive
    channel:
      $ref: '#/channels/address'
    bindings:
      mqtt:
        qos: 1
        retain: false
  clock:
    action: receive
    channel:
      $ref: '#/channels/clock'
    bindings:
      mqtt:
        qos: 0
        retain: false
  diagnose:
    action: receive
    channel:
      $ref: '#/channels/diagnose'
    bindings:
      mqtt:
        qos: 1
        retain: false
  round:
    action: receive
    channel:
      $ref: '#/channels/round'
    bindings:
      mqtt:
        qos: 1
        retain: false
  taxonomy:
    action: receive
    channel:
      $ref: '#/channels/taxonomy'
    bindings:
      mqtt:
        qos: 1
        retain: true
  retrain-queue:
    action: receive
    channel:
      $ref: '#/channels/retrain-queue'
    bindings:
      mqtt:
        qos: 1
        retain: true
components:
  schemas:
    Accuracy:
      description: 'A score with its evidence. Unless `source` is "user", it is agreement with the teacher of that name.


        `measured` is the hub''s Unix time, where the hub did the measuring.'
      properties:
        metric:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Metric
          type: string
        score:
          maximum: 1
          minimum: 0
          title: Score
          type: number
        frames:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Frames
          type: integer
        source:
          maxLength: 200
          minLength: 1
          pattern: ^[^\x00-\x1f\x7f]+$
          title: Source
          type: string
        measured:
          anyOf:
          - type: number
          - type: 'null'
          default: null
          title: Measured
      required:
      - metric
      - score
      - frames
      - source
      title: Accuracy
      type: object
    Address:
      description: Where a file can be downloaded for the next few minutes.
      properties:
        sha256:
          pattern: ^[0-9a-f]{64}$
          title: Sha256
          type: string
        url:
          maxLength: 4000
          pattern: ^https://
          title: Url
          type: string
      required:
      - sha256
      - url
      title: Address
      type: object
    Alarm:
      description: 'A suspected shift: to a look that is "novel", or to one that the device has "recognised" and wants confirmed.


        It is repeated until a verdict names it. `frames` says how many frames the device is willing to send.'
      properties:
        id:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Id
          type: string
        camera:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Camera
          type: string
        reason:
          enum:
          - novel
          - recognised
          title: Reason
          type: string
        domain:
          items:
            pattern: ^\w[\w .'-]{0,62}$
            type: string
          maxItems: 8
          title: Domain
          type: array
        signature:
          items:
            type: number
          maxItems: 512
          minItems: 1
          title: Signature
          type: array
        probe:
          pattern: ^[0-9a-f]{64}$
          title: Probe
          type: string
        frames:
          maximum: 64
          minimum: 0
          title: Frames
          type: integer
      required:
      - id
      - camera
      - reason
      - domain
      - signature
      - probe
      - frames
      title: Alarm
      type: object
    Annotation:
      description: Labels for one frame. A class outside `known` is neither trained nor scored on that frame.
      properties:
        output:
          discriminator: kind
          oneOf:
          - $ref: '#/components/schemas/Detections'
          - $ref: '#/components/schemas/Classification'
          - $ref: '#/components/schemas/Mask'
          title: Output
        known:
          items:
            maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          maxItems: 1000
          title: Known
          type: array
        source:
          default: user
          maxLength: 200
          minLength: 1
          pattern: ^[^\x00-\x1f\x7f]+$
          title: Source
          type: string
      required:
      - output
      - known
      title: Annotation
      type: object
    Blob:
      properties:
        sha256:
          pattern: ^[0-9a-f]{64}$
          title: Sha256
          type: string
        size:
          exclusiveMinimum: 0
          maximum: 2147483648
          title: Size
          type: integer
      required:
      - sha256
      - size
      title: Blob
      type: object
    CameraState:
      properties:
        domain:
          items:
            pattern: ^\w[\w .'-]{0,62}$
            type: string
          maxItems: 8
          title: Domain
          type: array
        expert:
          anyOf:
          - pattern: ^[0-9a-f]{64}$
            type: string
          - type: 'null'
          title: Expert
        adapter:
          anyOf:
          - pattern: ^[0-9a-f]{64}$
            type: string
          - type: 'null'
          default: null
          title: Adapter
        fault:
          anyOf:
          - enum:
            - black
            - covered
            - frozen
            type: string
          - type: 'null'
          default: null
          title: Fault
      required:
      - domain
      - expert
      title: CameraState
      type: object
    Check:
      description: '`ok` is none where it could not be checked. `advice` says what to do.'
      properties:
        name:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Name
          type: string
        ok:
          anyOf:
          - type: boolean
          - type: 'null'
          title: Ok
        detail:
          maxLength: 200
          minLength: 1
          pattern: ^[^\x00-\x1f\x7f]+$
          title: Detail
          type: string
        advice:
          anyOf:
          - maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          - type: 'null'
          default: null
          title: Advice
      required:
      - name
      - ok
      - detail
      title: Check
      type: object
    Classification:
      description: The likeliest classes, in order. A label has one, or none if the teacher was unsure.
      properties:
        kind:
          const: classes
          default: classes
          title: Kind
          type: string
        names:
          default: []
          items:
            maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          maxItems: 1000
          title: Names
          type: array
        scores:
          default: []
          items:
            maximum: 1
            minimum: 0
            type: number
          title: Scores
          type: array
      title: Classification
      type: object
    Clock:
      description: 'The hub''s Unix time, by which the device judges its own clock. A hub that was restored from before

        the device joined does not count it as a `member`, until it has renewed its certificate. `repeat` asks a device

        that was muted for its presence and state.'
      properties:
        time:
          title: Time
          type: number
        member:
          default: true
          title: Member
          type: boolean
        repeat:
          default: false
          title: Repeat
          type: boolean
      required:
      - time
      title: Clock
      type: object
    Decision:
      properties:
        age_s:
          minimum: 0
          title: Age S
          type: number
        text:
          maxLength: 200
          minLength: 1
          pattern: ^[^\x00-\x1f\x7f]+$
          title: Text
          type: string
      required:
      - age_s
      - text
      title: Decision
      type: object
    Desired:
      description: What the hub wants of the device.
      properties:
        manifest:
          $ref: '#/components/schemas/Signed'
      required:
      - manifest
      title: Desired
      type: object
    Detections:
      description: Parallel lists. Boxes are left, top, right and bottom, in the frame's pixels.
      properties:
        kind:
          const: detections
          default: detections
          title: Kind
          type: string
        boxes:
          default: []
          items:
            maxItems: 4
            minItems: 4
            prefixItems:
            - type: number
            - type: number
            - type: number
            - type: number
            type: array
          maxItems: 2000
          title: Boxes
          type: array
        scores:
          default: []
          items:
            maximum: 1
            minimum: 0
            type: number
          title: Scores
          type: array
        names:
          default: []
          items:
            maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          title: Names
          type: array
      title: Detections
      type: object
    Diagnose:
      description: A request that the device check itself.
      properties:
        id:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Id
          type: string
      required:
      - id
      title: Diagnose
      type: object
    Diagnosis:
      description: What the device's checks found, and its recent decisions.
      properties:
        id:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Id
          type: string
        checks:
          items:
            $ref: '#/components/schemas/Check'
          title: Checks
          type: array
        decisions:
          default: []
          items:
            $ref: '#/components/schemas/Decision'
          title: Decisions
          type: array
      required:
      - id
      - checks
      title: Diagnosis
      type: object
    Fetch:
      description: A request for the address of a file in the device's manifest.
      properties:
        sha256:
          pattern: ^[0-9a-f]{64}$
          title: Sha256
          type: string
      required:
      - sha256
      title: Fetch
      type: object
    Frame:
      description: One frame of a requested batch. The payload is the JPEG itself; the rest is JSON in the `header` property.
      properties:
        request:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Request
          type: string
        index:
          exclusiveMaximum: 64
          minimum: 0
          title: Index
          type: integer
      required:
      - request
      - index
      title: Frame
      type: object
    FrameRequest:
      description: 'Leave to send one batch of frames: those kept for `alarm`, or else new ones, `spacing_s` apart.'
      properties:
        id:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Id
          type: string
        camera:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Camera
          type: string
        count:
          maximum: 64
          minimum: 1
          title: Count
          type: integer
        alarm:
          anyOf:
          - pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
            type: string
          - type: 'null'
          default: null
          title: Alarm
        spacing_s:
          default: 0
          minimum: 0
          title: Spacing S
          type: number
      required:
      - id
      - camera
      - count
      title: FrameRequest
      type: object
    Job:
      properties:
        domain:
          items:
            pattern: ^\w[\w .'-]{0,62}$
            type: string
          maxItems: 8
          title: Domain
          type: array
        queue:
          enum:
          - high
          - middle
          - low
          title: Queue
          type: string
        frames:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Frames
          type: integer
        accuracy:
          anyOf:
          - type: number
          - type: 'null'
          default: null
          title: Accuracy
      required:
      - domain
      - queue
      - frames
      title: Job
      type: object
    JsonValue: {}
    Labels:
      description: The teacher's labels for one uploaded frame, in that frame's pixels.
      properties:
        request:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Request
          type: string
        index:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Index
          type: integer
        annotation:
          $ref: '#/components/schemas/Annotation'
      required:
      - request
      - index
      - annotation
      title: Labels
      type: object
    Mask:
      description: An 8-bit grey PNG that is stretched over the whole frame. A pixel is a place in `names`, or 255 for no
        class.
      properties:
        kind:
          const: mask
          default: mask
          title: Kind
          type: string
        names:
          items:
            maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          maxItems: 255
          title: Names
          type: array
        png:
          format: base64url
          title: Png
          type: string
      required:
      - names
      - png
      title: Mask
      type: object
    Node:
      description: A domain that the hub has named, and the mean signature of the frames that it named so.
      properties:
        domain:
          items:
            pattern: ^\w[\w .'-]{0,62}$
            type: string
          maxItems: 8
          title: Domain
          type: array
        frames:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Frames
          type: integer
        signature:
          items:
            type: number
          maxItems: 512
          minItems: 1
          title: Signature
          type: array
      required:
      - domain
      - frames
      - signature
      title: Node
      type: object
    Plan:
      description: 'The part of an order that devices are told. `budget` is for each device.


        They learn on their `table` of that name or, for an adapter to the `expert`, on their frames of a `domain`.'
      properties:
        learner:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Learner
          type: string
        options:
          default: {}
          maxProperties: 100
          patternProperties:
            ^[^\x00-\x1f\x7f]+$:
              $ref: '#/components/schemas/JsonValue'
          propertyNames:
            maxLength: 200
            minLength: 1
          title: Options
          type: object
        budget:
          exclusiveMinimum: 0
          maximum: 1.0e+30
          title: Budget
          type: number
        unit:
          default: seconds
          enum:
          - seconds
          - bytes
          title: Unit
          type: string
        costs:
          default: measured
          enum:
          - fixed
          - measured
          title: Costs
          type: string
        table:
          default: main
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Table
          type: string
        domain:
          default: []
          items:
            pattern: ^\w[\w .'-]{0,62}$
            type: string
          maxItems: 8
          title: Domain
          type: array
        expert:
          anyOf:
          - pattern: ^[0-9a-f]{64}$
            type: string
          - type: 'null'
          default: null
          title: Expert
        nonce:
          default: '0'
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Nonce
          type: string
      required:
      - learner
      - budget
      title: Plan
      type: object
    Presence:
      description: Whether the device is connected. The broker sends "lost" on its behalf.
      properties:
        status:
          enum:
          - online
          - stopped
          - lost
          title: Status
          type: string
        boot:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Boot
          type: string
      required:
      - status
      - boot
      title: Presence
      type: object
    Priority:
      description: A camera's active domain and its expert's latest accuracy there, which is `age_s` old. Sent each window.
      properties:
        camera:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Camera
          type: string
        domain:
          items:
            pattern: ^\w[\w .'-]{0,62}$
            type: string
          maxItems: 8
          title: Domain
          type: array
        accuracy:
          anyOf:
          - $ref: '#/components/schemas/Accuracy'
          - type: 'null'
          default: null
        age_s:
          anyOf:
          - minimum: 0
            type: number
          - type: 'null'
          default: null
          title: Age S
        uploads:
          default: true
          title: Uploads
          type: boolean
      required:
      - camera
      - domain
      title: Priority
      type: object
    Queues:
      description: The retraining job that is running, and those that wait, each queue in its order.
      properties:
        running:
          anyOf:
          - $ref: '#/components/schemas/Job'
          - type: 'null'
          default: null
        high:
          default: []
          items:
            $ref: '#/components/schemas/Job'
          title: High
          type: array
        middle:
          default: []
          items:
            $ref: '#/components/schemas/Job'
          title: Middle
          type: array
        low:
          default: []
          items:
            $ref: '#/components/schemas/Job'
          title: Low
          type: array
      title: Queues
      type: object
    Result:
      description: 'The answer for one frame. `missed` counts the results just before it that were dropped on the device.


        With a `fault`, the camera shows nothing or nothing new.'
      properties:
        camera:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Camera
          type: string
        boot:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Boot
          type: string
        sequence:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Sequence
          type: integer
        captured:
          title: Captured
          type: number
        clock_trusted:
          title: Clock Trusted
          type: boolean
        width:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Width
          type: integer
        height:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Height
          type: integer
        domain:
          items:
            pattern: ^\w[\w .'-]{0,62}$
            type: string
          maxItems: 8
          title: Domain
          type: array
        expert:
          pattern: ^[0-9a-f]{64}$
          title: Expert
          type: string
        adapter:
          anyOf:
          - pattern: ^[0-9a-f]{64}$
            type: string
          - type: 'null'
          default: null
          title: Adapter
        fault:
          anyOf:
          - enum:
            - black
            - covered
            - frozen
            type: string
          - type: 'null'
          default: null
          title: Fault
        output:
          discriminator: kind
          oneOf:
          - $ref: '#/components/schemas/Detections'
          - $ref: '#/components/schemas/Classification'
          - $ref: '#/components/schemas/Mask'
          title: Output
        missed:
          default: 0
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Missed
          type: integer
      required:
      - camera
      - boot
      - sequence
      - captured
      - clock_trusted
      - width
      - height
      - domain
      - expert
      - output
      title: Result
      type: object
    Round:
      description: 'Hub to device: take `steps` from `parameters` or, with no steps, summarise your data.


        `number` rises for each device. `terms` come until the device has trained on them. `spent` is the hub''s record.'
      properties:
        job:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Job
          type: integer
        number:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Number
          type: integer
        plan:
          $ref: '#/components/schemas/Plan'
        spent:
          default: 0
          maximum: 1.0e+30
          minimum: 0
          title: Spent
          type: number
        steps:
          default: 0
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Steps
          type: integer
        version:
          default: 0
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Version
          type: integer
        parameters:
          default: ''
          format: base64url
          maxLength: 4194304
          title: Parameters
          type: string
        stored:
          anyOf:
          - $ref: '#/components/schemas/Blob'
          - type: 'null'
          default: null
        address:
          anyOf:
          - $ref: '#/components/schemas/Address'
          - type: 'null'
          default: null
        terms:
          anyOf:
          - $ref: '#/components/schemas/Terms'
          - type: 'null'
          default: null
      required:
      - job
      - number
      - plan
      title: Round
      type: object
    Signed:
      description: A manifest's exact JSON text and the Ed25519 signature over it.
      properties:
        manifest:
          title: Manifest
          type: string
        signature:
          format: base64url
          title: Signature
          type: string
      required:
      - manifest
      - signature
      title: Signed
      type: object
    State:
      description: 'What the device runs and holds. `tuning` says how its latest try at an adapter went, or why it was skipped.


        `accelerator` is what it wants experts made for, and `fallback` says why one runs on something slower.

        `version` is the agent''s Acclimate version; 0.1.0 reports none.'
      properties:
        boot:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Boot
          type: string
        version:
          anyOf:
          - maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          - type: 'null'
          default: null
          title: Version
        runtime:
          anyOf:
          - maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          - type: 'null'
          title: Runtime
        accelerator:
          anyOf:
          - pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
            type: string
          - type: 'null'
          default: null
          title: Accelerator
        fallback:
          anyOf:
          - maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          - type: 'null'
          default: null
          title: Fallback
        serial:
          anyOf:
          - exclusiveMaximum: 9223372036854775808
            minimum: 0
            type: integer
          - type: 'null'
          title: Serial
        cameras:
          maxProperties: 64
          patternProperties:
            ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$:
              $ref: '#/components/schemas/CameraState'
          title: Cameras
          type: object
        held:
          items:
            pattern: ^[0-9a-f]{64}$
            type: string
          title: Held
          type: array
        fastest_ms:
          default: {}
          patternProperties:
            ^[0-9a-f]{64}$:
              type: number
          title: Fastest Ms
          type: object
        refused:
          default: {}
          patternProperties:
            ^[0-9a-f]{64}$:
              maxLength: 200
              minLength: 1
              pattern: ^[^\x00-\x1f\x7f]+$
              type: string
          title: Refused
          type: object
        downloading:
          anyOf:
          - pattern: ^[0-9a-f]{64}$
            type: string
          - type: 'null'
          default: null
          title: Downloading
        tuning:
          anyOf:
          - maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          - type: 'null'
          default: null
          title: Tuning
        problem:
          anyOf:
          - maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          - type: 'null'
          default: null
          title: Problem
      required:
      - boot
      - runtime
      - serial
      - cameras
      - held
      title: State
      type: object
    Summary:
      description: All that a device tells of its data. The data of an adapter has only `rows`.
      properties:
        features:
          default: []
          items:
            maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          maxItems: 500
          title: Features
          type: array
        means:
          default: []
          items:
            maximum: 1.0e+30
            minimum: -1.0e+30
            type: number
          title: Means
          type: array
        spreads:
          default: []
          items:
            maximum: 1.0e+30
            minimum: 0
            type: number
          title: Spreads
          type: array
        rows:
          maximum: 1000000000000
          minimum: 1
          title: Rows
          type: integer
        classes:
          default: []
          items:
            maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          maxItems: 100
          title: Classes
          type: array
      required:
      - rows
      title: Summary
      type: object
    Tariff:
      description: What a local step costs a device, and what a round costs it besides its steps.
      properties:
        step:
          maximum: 1.0e+30
          minimum: 0
          title: Step
          type: number
        round:
          maximum: 1.0e+30
          minimum: 1.0e-09
          title: Round
          type: number
      required:
      - step
      - round
      title: Tariff
      type: object
    Taxonomy:
      description: 'The tree is implied by the nodes'' paths.


        All domains share one covariance. `whitening` is the square matrix (little-endian float32, row by row) that

        undoes it, scaled so that a typical frame lies at a squared distance of 1 from its domain''s mean.'
      properties:
        version:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Version
          type: integer
        dimensions:
          items:
            pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
            type: string
          title: Dimensions
          type: array
        probe:
          pattern: ^[0-9a-f]{64}$
          title: Probe
          type: string
        whitening:
          format: base64url
          title: Whitening
          type: string
        nodes:
          items:
            $ref: '#/components/schemas/Node'
          maxItems: 1024
          title: Nodes
          type: array
      required:
      - version
      - dimensions
      - probe
      - whitening
      - nodes
      title: Taxonomy
      type: object
    Telemetry:
      description: Rates over the last window, and counts since the agent started.
      properties:
        boot:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Boot
          type: string
        uptime_s:
          minimum: 0
          title: Uptime S
          type: number
        fps:
          title: Fps
          type: number
        latency_ms:
          anyOf:
          - type: number
          - type: 'null'
          title: Latency Ms
        frames:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Frames
          type: integer
        switches:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Switches
          type: integer
        results_dropped:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Results Dropped
          type: integer
        traffic_bytes:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Traffic Bytes
          type: integer
      required:
      - boot
      - uptime_s
      - fps
      - latency_ms
      - frames
      - switches
      - results_dropped
      - traffic_bytes
      title: Telemetry
      type: object
    Terms:
      description: The scaling and the classes that all devices use.
      properties:
        features:
          default: []
          items:
            maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          maxItems: 500
          title: Features
          type: array
        means:
          default: []
          items:
            maximum: 1.0e+30
            minimum: -1.0e+30
            type: number
          title: Means
          type: array
        spreads:
          default: []
          items:
            maximum: 1.0e+30
            minimum: 0
            type: number
          title: Spreads
          type: array
        classes:
          default: []
          items:
            maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          maxItems: 500
          title: Classes
          type: array
      title: Terms
      type: object
    Update:
      description: 'Device to hub: the answer to a round, whose `number`, `version` and `steps` it repeats.


        `spent` is the total for the job, so that a lost or repeated update changes no account.'
      properties:
        job:
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Job
          type: integer
        number:
          exclusiveMaximum: 4611686018427387904
          minimum: 0
          title: Number
          type: integer
        version:
          default: 0
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Version
          type: integer
        steps:
          default: 0
          exclusiveMaximum: 9223372036854775808
          minimum: 0
          title: Steps
          type: integer
        outcome:
          enum:
          - summary
          - trained
          - unaffordable
          - no-data
          - interrupted
          title: Outcome
          type: string
        spent:
          maximum: 1.0e+30
          minimum: 0
          title: Spent
          type: number
        tariff:
          $ref: '#/components/schemas/Tariff'
        summary:
          anyOf:
          - $ref: '#/components/schemas/Summary'
          - type: 'null'
          default: null
        change:
          default: ''
          format: base64url
          maxLength: 4194304
          title: Change
          type: string
        reason:
          anyOf:
          - maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          - type: 'null'
          default: null
          title: Reason
      required:
      - job
      - number
      - outcome
      - spent
      - tariff
      title: Update
      type: object
    Verdict:
      description: The answer to an alarm. The root as `domain` means that the labeller abstained; none, that the hub is busy.
      properties:
        alarm:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Alarm
          type: string
        camera:
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
          title: Camera
          type: string
        domain:
          anyOf:
          - items:
              pattern: ^\w[\w .'-]{0,62}$
              type: string
            maxItems: 8
            type: array
          - type: 'null'
          title: Domain
        labeller:
          anyOf:
          - maxLength: 200
            minLength: 1
            pattern: ^[^\x00-\x1f\x7f]+$
            type: string
          - type: 'null'
          default: null
          title: Labeller
      required:
      - alarm
      - camera
      - domain
      title: Verdict
      type: object
